"""Names for the kinds of object that TensorFlow and Keras give no single type to."""

from typing import Any, TypeAlias

ConcreteFunction: TypeAlias = Any
"""One trace of a `tf.function`, or a function that psclient has built as a graph."""
Variable: TypeAlias = Any
"""A variable of TensorFlow's, whole or partitioned, or a wrapper of one such as Keras 3's."""
Trackable: TypeAlias = Any
"""Anything that a checkpoint can reach: a variable, a table, a layer, a list of those and so on."""
Layer: TypeAlias = Any
"""A layer or a model, of Keras 3 or of tf-keras."""
Optimizer: TypeAlias = Any
"""An optimizer, of Keras 3 or of tf-keras."""
Initializer: TypeAlias = Any
"""What gives a variable its first value: an initializer of Keras's, or any callable."""
Structure: TypeAlias = Any
"""Tensors, arrays or their specs, nested in the lists, tuples and dicts that `tf.nest` knows."""
