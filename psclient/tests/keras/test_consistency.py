"""What `consistency` does to the weights, on three workers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.keras import Trainer
from psclient.tests.keras.model_pairs import Hooks, assert_close, counting, line
from psclient.tests.support import LIMIT, Latch, in_background, until

X = np.random.default_rng(0).normal(size=(96, 3)).astype("float32")
Y = X @ np.float32([[1], [-2], [3]])
IN_ORDER = {"shuffle": False, "verbose": 0}


@pytest.fixture(scope="module")
def three():
    with psclient.LocalCluster(workers=3, ps=2) as cluster, psclient.Client(cluster) as client:
        yield client


class Custom(keras.Model):
    """A line whose `train_step` is `step(model, x, y)`. `extra` is no weight of the model."""

    def __init__(self, step):
        super().__init__()
        self.layer, self._step = keras.layers.Dense(1, kernel_initializer="ones"), step
        self.second = keras.optimizers.Adam(0.05)
        extra = keras.Variable(0.0)
        extra.constraint = shrink
        self.extra = lambda: extra
        self(X[:1])
        self.compile(keras.optimizers.Adam(0.1))
        self.optimizer.build([extra, *self.trainable_weights])

    def call(self, x):
        return self.layer(x)

    def gradients(self, x, y, variables):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x) + self.extra() - y) ** 2)
        return tape.gradient(loss, variables)

    def train_step(self, batch):
        self._step(self, *batch)
        return {}


def assign_before_apply(model, x, y):
    gradients = model.gradients(x, y, weights := model.trainable_weights)
    weights[0].assign(tf.clip_by_value(weights[0], -9, 9))
    model.optimizer.apply(gradients, weights)


def two_optimizers(model, x, y):
    gradients = model.gradients(x, y, weights := model.trainable_weights)
    model.optimizer.apply(gradients, weights)
    model.second.apply([3 * each + 1 for each in gradients], weights)


def one_optimizer_twice(model, x, y):
    gradients = model.gradients(x, y, weights := model.trainable_weights)
    model.optimizer.apply(gradients, weights)
    model.optimizer.apply([3 * each + 1 for each in gradients], weights)


def a_variable_outside_the_model(model, x, y):
    variables = [model.extra(), *model.trainable_weights]
    model.optimizer.apply(model.gradients(x, y, variables), variables)


def shrink(weight):
    return 0.9 * weight


@pytest.mark.parametrize(
    "make",
    [
        lambda: line(keras.optimizers.AdamW(0.1, weight_decay=0.1, amsgrad=True)),
        lambda: line(keras.optimizers.Adagrad(0.5), kernel_constraint="unit_norm"),
        lambda: line(keras.optimizers.SGD(0.1, momentum=0.5), kernel_constraint=shrink),
        lambda: line(keras.optimizers.LossScaleOptimizer(keras.optimizers.Ftrl(0.5))),
        lambda: line("rmsprop"),
        lambda: Custom(assign_before_apply),
        lambda: Custom(two_optimizers),
        lambda: Custom(one_optimizer_twice),
        lambda: Custom(a_variable_outside_the_model),
    ],
)
def test_sync_equals_local_keras_with_the_batches_joined(three, make):
    with three.strategy.scope():
        model = make()
    local, x, y = make(), X[:83], Y[:83]  # the last round has batches of 8 and 3
    Trainer(model, three, "sync").fit(x, y, batch_size=8, epochs=2, **IN_ORDER)
    local.fit(x, y, batch_size=24, epochs=2, **IN_ORDER)
    for ours, theirs in zip(model.get_weights(), local.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert 8 * model.optimizer.iterations.numpy() == 22 * local.optimizer.iterations.numpy()


def test_a_train_step_that_is_a_function_serves_one_setting_after_another(three):
    with three.strategy.scope():
        model = counting(bias_constraint=lambda bias: tf.minimum(bias, 3.0))
    model.train_step = tf.function(model.train_step)
    for setting, batches, bias in ("sync", 6, 2), ("async", 1, 3), ("async", 1, 3):
        Trainer(model, three, setting).fit(X[: 8 * batches], Y[: 8 * batches], 8, **IN_ORDER)
        assert model.get_weights()[1] == pytest.approx([bias])


def test_a_callback_that_sets_weights_loses_no_gradient(three):
    with three.strategy.scope():
        model = counting()
    bias = model.weights[1]
    clip = Hooks(lambda batch: bias.assign(np.minimum(bias.numpy(), 99)))
    Trainer(model, three, "sync").fit(X, Y, batch_size=8, callbacks=[clip], **IN_ORDER)
    assert bias.numpy() == pytest.approx([4])


def test_a_moving_average_has_the_last_round(three):
    with three.strategy.scope():
        model = counting(keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.0))
    Trainer(model, three, "sync").fit(X[:48], Y[:48], batch_size=8, **IN_ORDER)
    assert model.get_weights()[1] == pytest.approx([2])


@pytest.mark.parametrize("sharded", [False, True])
def test_a_fit_that_is_cut_short_leaves_no_round_behind(three, sharded):
    with three.strategy.scope():
        model = counting()
    data = (psclient.ShardedDataset.from_arrays((X, Y), batch_size=1),) if sharded else (X, Y, 1)
    fail = Hooks(lambda batch: 1 / (batch - 4))
    with pytest.raises(ZeroDivisionError):
        Trainer(model, three, "sync").fit(*data, callbacks=[fail], verbose=0)
    (before,) = model.get_weights()[1]
    assert before >= 2
    three.schedule(tf.function(lambda: three.strategy.run(model.train_step, ((X, Y),))))
    three.join(LIMIT)
    assert model.get_weights()[1] == pytest.approx([before + 1])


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
    latch, step = Latch(three), model.train_step

    def train_step(batch):  # no gradient is sent until all three have read the bias
        with tf.control_dependencies([tf.identity(model.weights[1])]):
            waited = latch.wait()
        with tf.control_dependencies([waited]):
            return step(batch)

    model.train_step = train_step
    opening = in_background(lambda: (until(lambda: latch.arrivals.numpy() == 3), latch.open()))
    Trainer(model, three).fit(X[:88], Y[:88], batch_size=8, **IN_ORDER)
    opening.result(LIMIT)
    assert model.get_weights()[1] == pytest.approx([4], abs=1e-3)  # each corrected step is 1
    assert 0 <= three.status().staleness < 11
    Trainer(model, three, "async").fit(X[:8], Y[:8], batch_size=8, **IN_ORDER)
    assert model.get_weights()[1] == pytest.approx([5], abs=1e-3)


@pytest.mark.parametrize("optimizer", [keras.optimizers.Adam, keras.optimizers.SGD])
def test_auto_counts_no_worker_that_has_no_shard(three, optimizer):
    with three.strategy.scope():
        model = counting(optimizer(1.0))
    Trainer(model, three).evaluate(X, Y, batch_size=1, verbose=0)
    data = psclient.ShardedDataset.from_arrays((X, Y), batch_size=8, shard_size=len(X))
    Trainer(model, three).fit(data, verbose=0)
    assert model.get_weights()[1] == pytest.approx([12], abs=1e-3)


def test_a_round_has_the_rate_of_its_first_batch(three):
    class OnlyTheFirst(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return tf.cast(step % 3 == 0, tf.float32)

    with three.strategy.scope():
        model = counting(keras.optimizers.SGD(OnlyTheFirst()))
    Trainer(model, three, "sync").fit(X, Y, batch_size=1, **IN_ORDER)
    assert model.get_weights()[1] == pytest.approx([32])


def test_a_batch_weighs_as_much_as_it_has_targets(three):
    def batches(size):
        data = tf.data.Dataset.from_tensor_slices((X[:19], Y[:19])).batch(size)
        return data.map(lambda x, y: ({"context": tf.ones((1, 3)), "x": x}, y))

    def make():
        inputs = {name: keras.Input((3,), name=name) for name in ("context", "x")}
        model = keras.Model(inputs, line("nadam")(inputs["context"] * inputs["x"]))
        model.compile("sgd", "mse")  # and the submodel's optimizer, which has no rule, is not used
        return model

    with three.strategy.scope():
        model = make()
    Trainer(model, three, "sync").fit(batches(8), **IN_ORDER)
    (local := make()).fit(batches(24), **IN_ORDER)
    assert_close(model.get_weights(), local.get_weights())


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


@pytest.mark.parametrize(
    ("optimizer", "most", "warning"),
    [("nadam", 3, "no rule for Nadam"), ("rmsprop", 2, "over 2 workers"), ("rmsprop", 3, "")],
)
def test_auto_warns_where_it_cannot_keep_the_accuracy(
    three, monkeypatch, caplog, optimizer, most, warning
):
    monkeypatch.setattr("psclient.keras.consistency._MOST_RMSPROP_WORKERS", most)
    with three.strategy.scope():
        model = line(optimizer)
    Trainer(model, three).fit(X, Y, verbose=0)
    assert warning in caplog.text and ("Stale gradients" in caplog.text) == bool(warning)


def test_what_cannot_be_honoured_is_refused(three):
    with three.strategy.scope():
        model = line("nadam")
    with pytest.raises(ValueError, match='must be "auto", "sync" or "async"'):
        Trainer(model, three, "Sync")
    with pytest.raises(ValueError, match="no rule for Nadam"):
        Trainer(model, three, "sync").fit(X, Y, verbose=0)
