"""Every assumption that psclient makes about TensorFlow's insides."""
