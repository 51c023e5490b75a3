"""A fixed and a dynamic table that the client trains itself, and all that they hold."""

import keras
import numpy as np
import tensorflow as tf

import psclient
from psclient.checkpoints.saver import Want
from psclient.client import internals_of
from psclient.store.specs import NEVER, STEP_SHIFT
from psclient.tfcompat.keras.state import slots_of

ROWS, WIDTH = 600, 8
FALLING = keras.optimizers.schedules.ExponentialDecay(0.05, 50, 0.7)
OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.1),
    "adagrad": lambda: keras.optimizers.Adagrad(0.1),
    "rowwise": lambda: psclient.keras.RowwiseAdagrad(0.1),
    "momentum": lambda: keras.optimizers.SGD(0.05, momentum=0.9),
    "adam": lambda: keras.optimizers.Adam(FALLING),
    "adamw": lambda: keras.optimizers.AdamW(FALLING, weight_decay=0.01, amsgrad=True),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "ftrl": lambda: keras.optimizers.Ftrl(FALLING, l1_regularization_strength=0.01),
}


class Tables:
    def __init__(self, client, optimizer="adagrad", dtype="float32", rows=ROWS, **admission):
        admission = {"capacity": 300, **admission}
        with (client.strategy if client else tf.distribute.get_strategy()).scope():
            self.fixed = keras.layers.Embedding(rows, WIDTH, dtype=dtype, name="fixed")
            self.fixed.build()
            self.dynamic = psclient.keras.DynamicEmbedding(
                WIDTH, dtype=dtype, name="dynamic", **admission
            )
            self.optimizer = optimizer and OPTIMIZERS[optimizer]()
        self._client, self.weights = client, [self.fixed.embeddings, self.dynamic.rows]
        self.step = tf.function(self._step, [tf.TensorSpec([None], tf.int64)])

    @property
    def trackables(self):
        found = {"fixed": self.fixed, "dynamic": self.dynamic, "optimizer": self.optimizer}
        return {name: each for name, each in found.items() if each}

    def build(self):
        with (self._client.strategy if self._client else tf.distribute.get_strategy()).scope():
            self.optimizer.build(self.weights)
        return self

    def train(self, *batches):
        for ids in batches:
            self.step(np.array(ids, np.int64))
        return self

    def state(self):
        """Returns the fixed table and its slots, and the same for the ids in use, in order."""
        slots = [*slots_of(self.optimizer)] if self.optimizer else []
        fixed, dynamic = ([w, *(s for of, _, s in slots if of is w)] for w in self.weights)
        entries, counters = self.dynamic.entries.numpy(), self.dynamic.state.numpy()[0]
        oldest = counters[1] + 1 - (self.dynamic.expire_after or NEVER)
        used = np.flatnonzero(entries[:, 1] >= max(1, int(oldest) << STEP_SHIFT))
        used = used[np.argsort(entries[used, 0])]
        by_id = [each.numpy()[used] for each in dynamic]
        return {
            "fixed": [each.numpy().astype("float64") for each in fixed],
            "dynamic": [each.astype("float64") for each in by_id],
            "entries": entries[used],
            "counters": counters,
        }

    def _step(self, ids):
        with tf.GradientTape() as tape:
            rows = self.fixed(ids % self.fixed.input_dim), self.dynamic(ids, training=True)
            loss = sum(tf.reduce_sum(tf.sin(3 * tf.cast(each, tf.float32) + 1)) for each in rows)
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)


def begin(client, directory, want=Want.LEAST):
    """Marks the moment of a save, and returns what writes it."""
    checkpoints = internals_of(client).checkpoints
    return checkpoints.saver.begin(checkpoints.by_directory[str(directory)], want)


def increment(client, directory):
    return begin(client, directory)()


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
