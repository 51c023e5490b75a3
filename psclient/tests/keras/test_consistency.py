"""What `consistency` does to the weights, on three workers."""

import keras
import numpy as np
import pytest

import psclient
from psclient.keras import Trainer

X = np.random.default_rng(0).normal(size=(96, 3)).astype("float32")
Y = X @ np.float32([[1], [-2], [3]])
IN_ORDER = {"shuffle": False, "verbose": 0}


@pytest.fixture(scope="module")
def three():
    with psclient.LocalCluster(workers=3, ps=2) as cluster, psclient.Client(cluster) as client:
        yield client


def line(optimizer, loss="mse", **options):
    layer = keras.layers.Dense(1, kernel_initializer="ones", **options)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(optimizer, loss)
    return model


def counting(optimizer=None):
    """Returns a model whose bias has a gradient of -1 in every batch."""
    return line(optimizer or keras.optimizers.SGD(1.0), lambda _, predicted: -predicted)


@pytest.mark.parametrize(
    "make",
    [
        lambda: line(keras.optimizers.AdamW(0.1, weight_decay=0.1, amsgrad=True)),
        lambda: line(keras.optimizers.Adagrad(0.5), kernel_constraint="non_neg"),
    ],
)
def test_sync_equals_local_keras_with_the_batches_joined(three, make):
    with three.strategy.scope():
        model = make()
    local = make()
    Trainer(model, three, "sync").fit(X[:88], Y[:88], batch_size=8, epochs=2, **IN_ORDER)
    local.fit(X[:88], Y[:88], batch_size=24, epochs=2, **IN_ORDER)
    for ours, theirs in zip(model.get_weights(), local.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert int(model.optimizer.iterations.numpy()) == 22


def test_sync_takes_a_sharded_dataset_in_rounds(three):
    with three.strategy.scope():
        model = counting()
    data = psclient.ShardedDataset.from_arrays((X[:88], Y[:88]), batch_size=8)
    Trainer(model, three, "sync").fit(data, verbose=0)
    batches = int(model.optimizer.iterations.numpy())
    assert batches >= 11
    assert model.get_weights()[1] == pytest.approx([-(-batches // 3)])


def test_auto_averages_and_applies_the_short_last_round(three):
    with three.strategy.scope():
        model = counting(keras.optimizers.Adam(1.0))
    Trainer(model, three).fit(X[:88], Y[:88], batch_size=8, epochs=2, **IN_ORDER)
    assert model.get_weights()[1] == pytest.approx([8], abs=1e-3)  # each corrected step is 1
    assert 0 <= three.status().staleness < 11
    Trainer(model, three, "async").fit(X[:8], Y[:8], batch_size=8, **IN_ORDER)
    assert model.get_weights()[1] == pytest.approx([9], abs=1e-3)


def test_a_save_has_every_gradient_before_it(three, tmp_path):
    with three.strategy.scope():
        model = counting()
    path = str(tmp_path / "{batch}.weights.h5")
    saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=2)
    Trainer(model, three, "sync").fit(X[:32], Y[:32], batch_size=8, callbacks=[saver], **IN_ORDER)
    local = counting()
    local.optimizer.build(local.trainable_weights)
    local.load_weights(path.format(batch=2))
    assert local.get_weights()[1] == pytest.approx([1])


def test_a_checkpoint_ends_the_round(three, tmp_path):
    with three.strategy.scope():
        model = counting()
    checkpointer = three.checkpoint(tmp_path, every=1, keep=None, model=model)
    Trainer(model, three, "sync").fit(X[:24], Y[:24], batch_size=8, **IN_ORDER)
    checkpointer.close()
    assert model.get_weights()[1] == pytest.approx([3])


def test_what_cannot_be_honoured_is_refused(three):
    with three.strategy.scope():
        model = line("rmsprop")
    with pytest.raises(ValueError, match='must be "auto", "sync" or "async"'):
        Trainer(model, three, "Sync")
    with pytest.raises(ValueError, match="no rule for RMSprop"):
        Trainer(model, three, "sync").fit(X, Y, verbose=0)
