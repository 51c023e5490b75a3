"""A small model with an embedding and Adam, in each of the three optimizer families."""

import importlib.metadata
import tempfile

import tensorflow as tf
from packaging.version import Version

partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner


def keras_is_before(release):
    return Version(importlib.metadata.version("keras")) < Version(release)


class Embedder:
    def __init__(self, client, kind="tf-keras"):
        if kind == "keras":
            import keras
        else:
            import tf_keras as keras
        optimizers = keras.optimizers.legacy if kind == "legacy" else keras.optimizers
        with client.strategy.scope():
            layers = keras.layers.Embedding(12, 4), keras.layers.Dense(2)
            model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
            optimizer = optimizers.Adam(0.1)
        self.trackables = {"model": model, "optimizer": optimizer}

        def train():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(tf.constant([[1, 7, 11]])) ** 2)
            variables = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
            return loss

        self.step = tf.function(lambda: client.strategy.run(train))

    def values(self):
        """Every value that is now on the ps tasks, by its name in a checkpoint."""
        with tempfile.TemporaryDirectory() as directory:
            return values_in(tf.train.Checkpoint(**self.trackables).write(f"{directory}/now"))


def values_in(path):
    reader = tf.train.load_checkpoint(path)
    names = reader.get_variable_to_shape_map()
    return {n: reader.get_tensor(n) for n in names if n.startswith(("model", "optimizer"))}
