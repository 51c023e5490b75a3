"""The insides of `tf.function`, and of the graphs and ops that it makes."""
