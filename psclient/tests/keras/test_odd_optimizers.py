"""A custom loop gives Keras's own result with optimizers and variables that are unusual."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient.tests.keras.model_pairs import assert_close
from psclient.tests.models import partitioner

optimizers = keras.optimizers
START = np.arange(12, dtype="float32").reshape(6, 2) / 10


class OwnSlots(optimizers.Adam):
    def add_variable_from_reference(self, reference_variable, name=None, initializer="zeros"):
        self.add_variable(())  # so that the slot goes to the other ps
        return self.add_variable(reference_variable.shape, initializer)


class OwnHook(optimizers.Adam):
    def _backend_update_step(self, *args):
        super()._backend_update_step(*args)


def rows(ids=(1, 4, 1)):
    return tf.IndexedSlices(tf.ones([len(ids), 2]), tf.constant(ids), tf.constant([6, 2]))


def zeroed_adagrad(variable):
    optimizer = optimizers.Adagrad(0.1)
    optimizer.build([variable])
    optimizer._accumulators[0].assign(np.zeros((6, 2)))
    return optimizer


# Each has its optimizer, its gradients, the variable's own options, and its number of parts.
CASES = {
    "zeroed slots": (zeroed_adagrad, lambda: [tf.fill([6, 2], 1e-5)], {}, 1),
    "listed twice": (lambda _: optimizers.Adagrad(0.1), lambda: [rows(), rows()], {}, 1),
    "variable beta": (lambda _: optimizers.Adam(0.1, tf.Variable(0.8)), lambda: [START], {}, 1),
    "slots elsewhere": (lambda _: OwnSlots(0.1), lambda: [START], {}, 1),
    "own hook": (lambda _: OwnHook(0.1), lambda: [rows()], {}, 1),
    "unknown rows": (lambda _: optimizers.SGD(0.1), lambda: [rows()], {"shape": [None, 2]}, 1),
    "broadcast": (lambda _: optimizers.SGD(0.1, 0.5), lambda: [tf.ones([2])], {}, 1),
    "nesterov=1": (lambda _: optimizers.SGD(0.1, 0.5, 1), lambda: [START], {}, 1),
    "partitioned": (lambda _: optimizers.Adagrad(0.1), lambda: [rows()], {}, 2),
}


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_that_of_local_keras(solo, case):
    make_optimizer, gradients, options, parts = CASES[case]
    client = solo(variable_partitioner=partitioner(parts) if parts > 1 else None)

    def make():
        variable = tf.Variable(START, **options)
        optimizer = make_optimizer(variable)
        optimizer.build([variable])

        def step():
            given = [g if tf.is_tensor(g) else tf.constant(g) for g in gradients()]
            optimizer.apply(given, [variable] * len(given))

        return variable, step

    local, local_step = make()
    with client.strategy.scope():
        remote, remote_step = make()
    scheduled = tf.function(lambda: client.strategy.run(remote_step), autograph=False)
    for _ in range(2):
        local_step()
        client.schedule(scheduled).fetch()
    assert_close(remote.numpy(), local.numpy())
    assert np.abs(local.numpy() - START).max() > 1e-3
