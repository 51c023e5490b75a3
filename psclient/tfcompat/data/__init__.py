"""The insides of `tf.data`, and of the ops by which a dataset calls Python."""
