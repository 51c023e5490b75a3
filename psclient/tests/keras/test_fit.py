"""With one worker `fit` is Keras's own, and with more it loses nothing."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import psclient
from psclient import ShardedDataset
from psclient.tests.keras.model_pairs import (
    IN_ORDER,
    WEIGHTS,
    Hooks,
    X,
    Y,
    assert_close,
    assert_same_fit,
    dense,
    model_pair,
    on_cluster,
)
from psclient.tests.models import keras_is_before

layers, optimizers = keras.layers, keras.optimizers
WRAPPERS = ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
BUILT_IN = [
    kind
    for name, kind in vars(optimizers).items()
    if isinstance(kind, type) and issubclass(kind, keras.Optimizer) and name not in WRAPPERS
    if not (name == "Muon" and keras_is_before("3.13"))  # which fails in local Keras too
]


class EveryOptimizer(keras.Model):
    """A small dense model for each optimizer, trained by one custom step."""

    def __init__(self):
        super().__init__()
        self.own = [kind(learning_rate=0.05) for kind in BUILT_IN] + [
            optimizers.SGD(0.1, momentum=0.9, nesterov=True, clipvalue=0.05),
            optimizers.Adam(0.05, amsgrad=True, global_clipnorm=0.1, use_ema=True),
            optimizers.LossScaleOptimizer(optimizers.Adam(0.05), dynamic_growth_steps=2),
        ]
        self.heads = [layers.Dense(2) for _ in self.own]
        self(X[:1])
        self.compile(None)

    def call(self, x):
        return [head(x) for head in self.heads]

    def train_step(self, data):
        x, y = data
        for head, optimizer in zip(self.heads, self.own, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((head(x) - y) ** 2)
                scaled = optimizer.scale_loss(loss)
            optimizer.apply(tape.gradient(scaled, head.weights), head.weights)
        return {"last loss": loss}


@pytest.mark.slow
def test_each_built_in_optimizer_gives_the_weights_of_local_keras(solo):
    assert len(BUILT_IN) >= 12
    assert_same_fit(solo(), EveryOptimizer, X[:96], Y[:96], epochs=2)


@pytest.mark.slow
def test_batch_norm_dropout_constraints_clipping_schedules_and_validation(solo):
    def make():
        rate = optimizers.schedules.ExponentialDecay(0.1, 3, 0.5)
        bounded = layers.Dense(
            3, use_bias=False, kernel_constraint="unit_norm", kernel_regularizer="l2"
        )
        hidden = bounded, layers.BatchNormalization(), layers.Dropout(0.3, seed=1)
        return dense(optimizers.Adam(rate, clipnorm=0.5), *hidden, weighted_metrics=["accuracy"])

    options = {"validation_split": 0.36, "validation_freq": 2, "class_weight": {0: 3, 1: 1}}
    assert_same_fit(solo(), make, X, Y, epochs=4, **options)


def test_dicts_of_arrays_several_outputs_and_sample_weights(solo):
    def make():
        inputs = {"a": keras.Input((3,), name="a"), "b": keras.Input((1,), name="b")}
        joined = layers.Concatenate()(list(inputs.values()))
        model = keras.Model(inputs, {name: layers.Dense(1, name=name)(joined) for name in "pq"})
        model.compile("sgd", {"p": "mse", "q": "mae"}, {"p": 1, "q": 2}, {"q": ["mse"]})
        return model

    x, y = {"a": X[:, :3].astype("float64"), "b": X[:, 3:]}, {"p": Y, "q": -Y}
    local, _, trainer = assert_same_fit(
        solo(), make, x, y, sample_weight=WEIGHTS, batch_size=50, eager=True
    )
    assert_close(trainer.predict(x, verbose=0), local.predict(x, verbose=0))
    assert_close(trainer.evaluate(x, y, 50, 0), local.evaluate(x, y, 50, 0))


def test_steps_per_epoch_goes_on_through_a_dataset_as_keras_does(solo):
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)
    with pytest.warns(UserWarning, match="ran out after 2 batches, but steps_per_epoch is 4"):
        assert_same_fit(solo(), dense, data, epochs=4, steps_per_epoch=4, eager=True)


@pytest.mark.slow
def test_no_update_is_lost_with_any_kind_of_input(client):
    metrics = keras.metrics.AUC, keras.metrics.Precision, keras.metrics.Recall
    model, trainer = on_cluster(client, lambda: dense("adam", metrics=[m() for m in metrics]))
    x, y = np.tile(X, (128, 1)), np.ones((12_800, 1), "float32")

    def dataset():
        return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(100).batch(32)

    inputs = [
        {"x": x, "y": y},
        {"x": dataset()},
        {"x": dataset},
        {"x": lambda context: dataset().take(7), "steps_per_epoch": 400},
        {"x": ShardedDataset.from_arrays((x, y), 32, shard_size=3200, shuffle=True)},
    ]
    for number, given in enumerate(inputs, 1):
        hooks = Hooks()
        trainer.fit(**given, verbose=0, callbacks=[hooks])
        mean, (auc, _, recall) = model.metrics[0], model.metrics[1].metrics
        assert (model.optimizer.iterations.numpy(), mean.count.numpy()) == (400 * number, 12_800)
        assert np.all(auc.true_positives.numpy() + auc.false_negatives.numpy() == 12_800)
        assert recall.true_positives.numpy() + recall.false_negatives.numpy() == 12_800
        assert hooks.batches == list(range(400))
        assert len({logs["loss"] for logs in hooks.logs}) > 300


def test_arrays_are_shuffled_afresh_each_epoch(solo):
    _, trainer = on_cluster(solo(), lambda: dense(optimizers.SGD(0.0), steps_per_execution=2))
    hooks = Hooks()
    history = trainer.fit(X, Y, batch_size=20, epochs=2, verbose=0, callbacks=[hooks]).history
    assert hooks.batches == [1, 3, 4] * 2
    assert hooks.logs[0] != hooks.logs[3] and history["loss"][0] == pytest.approx(
        history["loss"][1]
    )


def test_callbacks(client, tmp_path, capsys):
    model, trainer = on_cluster(client, lambda: dense(optimizers.SGD(0.1)))
    made = keras.callbacks
    callbacks = [
        made.EarlyStopping(min_delta=9, patience=2, restore_best_weights=True),
        made.ReduceLROnPlateau(min_delta=9, patience=1, factor=0.5),
        made.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        made.TensorBoard(tmp_path, update_freq=2),
    ]
    history = trainer.fit(X, Y, epochs=9, validation_data=(X, Y), callbacks=callbacks)
    assert history is model.history and history.epoch == [0, 1, 2]
    assert history.history["learning_rate"] == pytest.approx([0.1, 0.1, 0.05])
    assert_close(model.get_weights(), keras.saving.load_model(tmp_path / "1.keras").get_weights())
    shown = capsys.readouterr().out
    assert "Epoch 3/9" in shown and "4/4" in shown and "val_loss" in shown
    (events,) = (tmp_path / "train").iterdir()
    tags = [v.tag for event in EventFileLoader(str(events)).Load() for v in event.summary.value]
    assert (tags.count("epoch_loss"), tags.count("batch_loss")) == (3, 6)

    def interrupt(batch):
        if model.history.epoch == [0, 1]:
            raise KeyboardInterrupt

    backup = made.BackupAndRestore(tmp_path / "backup")
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(X, Y, epochs=4, verbose=0, callbacks=[backup, Hooks(interrupt)])
    assert client.done()
    assert trainer.fit(X, Y, epochs=4, verbose=0, callbacks=[backup]).epoch == [2, 3]
    assert model.optimizer.iterations.numpy() == 4 * 7 and not (tmp_path / "backup").exists()

    endless = tf.data.Dataset.from_tensor_slices((X, Y)).batch(32).repeat()
    hooks = Hooks(lambda batch: setattr(model, "stop_training", batch == 5))
    trainer.fit(endless, epochs=2, steps_per_epoch=10**9, verbose=0, callbacks=[hooks])
    assert hooks.batches == list(range(6)) and client.done()


def test_what_cannot_be_honoured_is_refused_by_name(client):
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(32)
    _, trainer = on_cluster(client, dense)
    for cause, arguments in {
        "steps_per_epoch must be given": {"x": data.repeat()},
        "steps_per_epoch must be": {"x": ShardedDataset.from_arrays(X, 8), "steps_per_epoch": 0},
        "validation_steps must be given": {"x": data, "validation_data": data.repeat()},
        "validation_split needs arrays": {"x": data, "validation_split": 0.1},
        "sample_weight can be given only": {"x": data, "sample_weight": WEIGHTS},
        "batch_size must be": {"x": X, "y": Y, "batch_size": 0},
        "must return a tf.data.Dataset": {"x": lambda: X},
        "same number of samples": {"x": X, "y": Y[:5]},
        "no batches": {"x": data.take(0)},
    }.items():
        with pytest.raises(ValueError, match=cause):
            trainer.fit(**arguments, verbose=0)
    for cause, make in {
        "run_eagerly": lambda: dense(run_eagerly=True),
        "jit_compile": lambda: dense(jit_compile=True),
        "gradient_accumulation_steps": lambda: dense(optimizers.SGD(gradient_accumulation_steps=2)),
        r"compile\(\) before fit": lambda: keras.Sequential([layers.Dense(1)]),
    }.items():
        with pytest.raises(ValueError, match=cause):
            on_cluster(client, make)[1].fit(X, Y)
    with pytest.raises(ValueError, match=r"kernel is not on a parameter server.*strategy.scope"):
        psclient.keras.Trainer(dense(), client).fit(X, Y)

    broken = data.map(lambda x, y: (x, y)).concatenate(tf.data.Dataset.from_tensors((X, Y[:7])))
    with pytest.raises(tf.errors.InvalidArgumentError):
        trainer.fit(broken, verbose=0)
    assert trainer.fit(data, **IN_ORDER).epoch == [0]


def test_mixed_precision_trains_as_it_does_locally(solo):
    def make():
        hidden = layers.Dense(3, dtype="mixed_float16"), layers.Dense(3, dtype="mixed_bfloat16")
        return dense(optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 128.0), *hidden)

    local, model, trainer = model_pair(solo(), make, eager=True)
    local.fit(X[:96], Y[:96], **IN_ORDER)
    trainer.fit(X[:96], Y[:96], **IN_ORDER)
    assert model.optimizer.iterations.numpy() == 3
    for ours, theirs in zip(model.get_weights(), local.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
