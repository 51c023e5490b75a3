"""Large tables: partitioned, updated by rows, and saved for plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.keras.model_pairs import IN_ORDER, assert_close, assert_same_fit, on_cluster
from psclient.tests.models import partitioner
from psclient.tests.support import loopback_bytes, run_python

layers, optimizers = keras.layers, keras.optimizers
IDS = np.int32([[0, 10], [5, 6], [10, -2], [0, 0]])  # -2 is row 9
USED, UNUSED = [0, 5, 6, 9, 10], [1, 2, 3, 4, 7, 8]
TARGETS = np.float32([[1], [0], [2], [-1]])


def recommender(optimizer, rows=11, width=2, **compile):
    table = layers.Embedding(rows, width)
    model = keras.Sequential(
        [keras.Input((2,), dtype="int32"), table, layers.Flatten(), layers.Dense(1)]
    )
    model.compile(optimizer, "mse", **compile)
    return model


def batches_of(ids, count=1):
    """The same batch so many times, with a size that the step does not know."""
    rows = np.tile(ids, (count, 1)), np.tile(TARGETS, (count, 1))
    return tf.data.Dataset.from_tensor_slices(rows).batch(len(ids))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optimizers.SGD(0.1, momentum=0.5, clipvalue=0.2),
        lambda: optimizers.Adagrad(0.1, clipnorm=0.5),
        lambda: optimizers.Ftrl(0.1, l1_regularization_strength=0.01),
        lambda: optimizers.AdamW(0.1, weight_decay=0.1, global_clipnorm=0.5),
        lambda: optimizers.SGD(0.1, momentum=0.5, nesterov=True, weight_decay=0.1),
        lambda: optimizers.Adagrad(0.1, initial_accumulator_value=0, epsilon=0.01),
        lambda: optimizers.Ftrl(0.1, -0.6, 0.2, 0.01, 0.02, 0.03, beta=0.1, weight_decay=0.1),
        lambda: optimizers.Adam(0.1, amsgrad=True),
    ],
    ids=["SGD", "Adagrad", "Ftrl", "AdamW", "Nesterov", "epsilon", "all of Ftrl", "AMSGrad"],
)
def test_lazily_the_rows_used_get_the_update_of_keras_and_no_other_is_touched(solo, optimizer):
    client = solo(variable_partitioner=partitioner(2), lazy_updates=True)
    model, trainer = on_cluster(client, lambda: recommender(optimizer()))
    local, before = recommender(optimizer(), run_eagerly=True), model.get_weights()
    local.set_weights(before)
    for _ in range(3):
        local.train_on_batch(IDS, TARGETS)
    trainer.fit(batches_of(IDS, 3), **IN_ORDER)
    (table, *others), (expected, *expected_others) = model.get_weights(), local.get_weights()
    assert_close([table[USED], *others], [expected[USED], *expected_others])
    np.testing.assert_array_equal(table[UNUSED], before[0][UNUSED])
    for variable in (model.weights[0], model.optimizer.variables[2]):
        assert sorted(variable.value.spec.tasks) == [0, 1]

    trainer.fit(batches_of(np.ones_like(IDS)), **IN_ORDER)  # momentum does not move the others
    np.testing.assert_array_equal(model.get_weights()[0][USED], table[USED])


@pytest.mark.parametrize("optimizer", ["Adadelta", "Lamb"])
def test_other_optimizers_update_a_partitioned_table_as_keras_does(solo, optimizer):
    client = solo(variable_partitioner=partitioner(2))
    kind = getattr(keras.optimizers, optimizer)
    _, _, trainer = assert_same_fit(
        client, lambda: recommender(kind()), IDS, TARGETS, epochs=2, eager=True
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[11 11\].*not in \[0, 11\)"):
        trainer.fit(IDS + 1, TARGETS, verbose=0)


@pytest.mark.parametrize("parts", [1, 2])
def test_a_step_moves_only_its_rows(solo, parts):
    client = solo(variable_partitioner=partitioner(parts))
    _, trainer = on_cluster(client, lambda: recommender(optimizers.Adam(clipvalue=1), 100_000, 32))
    ids = np.random.default_rng(0).integers(100_000, size=(960, 2))
    data = ids, np.ones((960, 1))
    trainer.fit(*data, verbose=0, steps_per_epoch=2, batch_size=32)
    assert (
        min(loopback_bytes(lambda: trainer.fit(*data, verbose=0)) for _ in range(2)) < 30 * 50_000
    )


def test_mixed_precision_moves_only_its_rows_too(solo):
    def make():
        table = layers.Embedding(100_000, 32, dtype="mixed_bfloat16")
        model = keras.Sequential([keras.Input((), dtype="int32"), table, layers.Dense(1)])
        model.compile("adagrad", "mse")
        return model

    _, trainer = on_cluster(solo(), make)
    data = np.arange(640), np.ones(640)
    trainer.fit(*data, verbose=0)
    assert loopback_bytes(lambda: trainer.fit(*data, verbose=0)) < 20 * 50_000


def test_no_sum_of_a_row_is_lost(client):
    def make():
        model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(3, 1)])
        model.compile(optimizers.Ftrl(initial_accumulator_value=0), lambda y, output: output)
        return model

    model, trainer = on_cluster(client, make)
    trainer.fit(np.ones(256, "int32"), np.ones(256), 1, **IN_ORDER)
    assert model.optimizer._accumulators[0].numpy().tolist() == [[0], [256], [0]]


def test_plain_schedule_loses_no_update_of_a_partitioned_variable(connect, cluster):
    client = connect(cluster, variable_partitioner=partitioner(2))
    with client.strategy.scope():
        model, auc = recommender("sgd"), keras.metrics.AUC(num_thresholds=4)
        model.optimizer.build(model.trainable_variables)

    def train():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(IDS) - TARGETS) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))
        auc.update_state([1], [0.5])
        return loss

    step = tf.function(lambda: client.strategy.run(train), autograph=False)
    losses = client.fetch([client.schedule(step) for _ in range(100)])
    assert losses[-1] < losses[0]
    assert list(auc.true_positives.numpy() + auc.false_negatives.numpy()) == [100] * 4


@pytest.mark.slow
def test_a_partitioned_model_is_saved_whole(connect, cluster, tmp_path):
    client = connect(cluster, variable_partitioner=partitioner(2))
    model, trainer = on_cluster(client, lambda: recommender("adam"))
    trainer.fit(IDS, TARGETS, epochs=2, verbose=0)
    state = [v.numpy() for v in (*model.weights, *model.optimizer.variables)]
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    client.checkpoint(tmp_path, model=model).save()
    np.save(tmp_path / "expected.npy", trainer.predict(IDS, verbose=0))
    plain = f"""
import sys, keras, numpy as np
model = keras.saving.load_model("{tmp_path}/model.keras")
predicted = model(np.int32({IDS.tolist()}))
np.testing.assert_allclose(predicted, np.load("{tmp_path}/expected.npy"), 1e-5)
assert model.optimizer.iterations.numpy() == 2 and "psclient" not in sys.modules
"""
    run_python(plain)

    client.close()
    client = connect(cluster, variable_partitioner=partitioner(3))
    with client.strategy.scope():
        loaded, restored = keras.saving.load_model(tmp_path / "model.keras"), recommender("adam")
    assert client.checkpoint(tmp_path, model=restored).restore()  # before its optimizer is built
    psclient.keras.Trainer(restored, client).evaluate(IDS, TARGETS, verbose=0)
    for copy in (loaded, restored):
        assert_close([v.numpy() for v in (*copy.weights, *copy.optimizer.variables)], state)
