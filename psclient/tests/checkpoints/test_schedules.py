"""A warm start begins a learning-rate schedule again, and goes on with the step count."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient.tests.keras.model_pairs import IN_ORDER, X, Y, assert_close, dense, on_cluster

pytestmark = pytest.mark.shared_client


def decay(library=keras):
    """Is 0.4 at step 0, and 0 from step 4 on."""
    return library.optimizers.schedules.PolynomialDecay(0.4, 4, 0.0)


def adam():
    return dense(keras.optimizers.Adam(decay()))


def rate(model):
    return pytest.approx(float(model.optimizer.learning_rate))


def test_the_second_day_trains_as_local_keras_does_with_a_schedule_that_repeats(solo, tmp_path):
    class Daily(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return decay()(step % 4)

    keras.utils.set_random_seed(1)
    client, local = solo(), dense(keras.optimizers.Adam(Daily()), run_eagerly=True)
    local.fit(X, Y, 25, epochs=2, **IN_ORDER)
    (monday, trainer), (tuesday, second) = on_cluster(client, adam), on_cluster(client, adam)
    trainer.fit(X, Y, 25, **IN_ORDER)
    second.fit(X[:25], Y[:25], 25, **IN_ORDER)  # so its step has been traced already
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    second.fit(X, Y, 25, **IN_ORDER)
    assert tuesday.optimizer.iterations.numpy() == 8
    assert_close(tuesday.get_weights(), local.get_weights())


def test_a_model_that_was_made_outside_the_scope_gets_its_slots_and_can_be_pickled(
    client, tmp_path
):
    monday, tuesday = adam(), adam()
    monday.run_eagerly = True
    monday.fit(X, Y, 25, **IN_ORDER)
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    assert_close(tuesday.optimizer.variables, monday.optimizer.variables)
    schedule = pickle.loads(pickle.dumps(tuesday.optimizer._learning_rate))
    assert float(schedule(5)) == pytest.approx(0.3)


def test_the_start_of_a_schedule_is_saved_and_can_be_continued(client, tmp_path):
    with client.strategy.scope():
        monday, tuesday, resumed, continued, wednesday = (adam() for _ in range(5))
    monday.optimizer.iterations.assign(100)
    client.checkpoint(tmp_path / "monday", model=monday).save()
    client.warm_start(tmp_path / "monday", model=tuesday)
    tuesday.optimizer.iterations.assign_add(1)
    client.checkpoint(tmp_path / "tuesday", model=tuesday).save()
    assert client.checkpoint(tmp_path / "tuesday", model=resumed).restore()
    client.warm_start(tmp_path / "tuesday", continue_schedules=True, model=continued)
    client.warm_start(tmp_path / "tuesday", model=wednesday)
    assert [*map(rate, (tuesday, resumed, continued, wednesday))] == [0.3, 0.3, 0.3, 0.4]
    assert client.checkpoint(tmp_path / "monday", model=tuesday).restore() and rate(tuesday) == 0
    with pytest.raises(ValueError, match="continue_schedules must be a bool"):
        client.warm_start(tmp_path / "monday", continue_schedules="no", model=tuesday)

    wednesday.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras").optimizer._learning_rate
    assert type(loaded) is type(decay()) and loaded.get_config() == decay().get_config()


@pytest.mark.parametrize("kind", ["wrapped", "tf-keras", "legacy"])
def test_each_kind_of_optimizer_starts_again_and_a_shared_schedule_stays(client, tmp_path, kind):
    library = keras if kind == "wrapped" else pytest.importorskip("tf_keras")
    schedule = decay(library)

    def make(steps):
        module = library.optimizers.legacy if kind == "legacy" else library.optimizers
        weight, inner = (
            (keras if kind == "wrapped" else tf).Variable(np.float32(0)),
            module.SGD(schedule),
        )
        inner.iterations.assign(steps)
        outer = keras.optimizers.LossScaleOptimizer(inner, 1.0) if kind == "wrapped" else inner
        return {"weight": weight, "optimizer": outer}

    with client.strategy.scope():
        monday, tuesday = make(100), make(0)
    client.checkpoint(tmp_path, **monday).save()
    client.warm_start(tmp_path, **tuesday)
    optimizer, weight = tuesday["optimizer"], tuesday["weight"]

    def step():
        optimizer.apply_gradients([(tf.constant(-1.0), weight)])

    client.schedule(tf.function(lambda: client.strategy.run(step), autograph=False)).fetch()
    assert weight.numpy() == pytest.approx(0.4) and schedule(100) == 0
