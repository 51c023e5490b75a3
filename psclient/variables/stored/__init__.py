"""How TensorFlow and Keras see a variable that lives in the store.

`stores` has the process's connections. A `StoredVariable` is the `tf.Variable` inside Keras's own,
and a `StoredPart` is what checkpoints read and write. `dynamic` has what a dynamic table adds.
"""
