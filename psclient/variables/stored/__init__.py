"""How TensorFlow and Keras see a variable that lives in the store.

`stores` has the process's connections. A `StoredVariable` is the `tf.Variable` inside Keras's own,
and a `StoredPart` is how ops read and write one part. `dynamic` has what a dynamic table adds.
"""
