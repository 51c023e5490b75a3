"""Everything that touches TensorFlow: traces, remote calls, values, datasets and membership."""
