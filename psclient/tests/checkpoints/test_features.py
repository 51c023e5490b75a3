"""The layers that read concatenated features are carried over feature by feature."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient.tests.checkpoints.click_models import scramble
from psclient.tests.models import partitioner

IDS = {name: np.arange(8) * (n + 1) % 5 for n, name in enumerate(["ad", "user", "site", "geo"])}
pytestmark = pytest.mark.shared_client


def plain(own, rows):
    return own.Concatenate()(rows)


def normalized(own, rows):
    joined = own.Dropout(0.5)(own.BatchNormalization(name="norm")(own.Concatenate()(rows)))
    return own.Dense(3, "tanh", name="hidden")(joined)


def nested(own, rows):
    stack = [own.BatchNormalization(), own.Dense(3), own.LayerNormalization(), own.Dense(2)]
    return keras.Sequential(stack, name="tower")(keras.ops.concatenate(rows, -1))


def stacked(own, rows):
    return own.Flatten()(own.Concatenate(1)([own.Reshape((1, 2))(row) for row in rows]))


def crossed(own, rows):
    first = last = own.Concatenate()(rows)
    for number in range(2):
        last = first * own.Dense(first.shape[-1], name=f"cross{number}")(last) + last
    return own.Concatenate()([last, own.Dense(3, name="deep")(first)])


def with_pairs(own, rows):
    pairs = [own.Dot(1)([a, b]) for n, a in enumerate(rows) for b in rows[:n]]
    return own.Concatenate()([*pairs, *rows])


def attending(own, rows):
    stack = keras.ops.stack(rows, 1)
    return own.Flatten()(stack + own.Dense(2, "tanh", name="each")(stack))


def residual(own, rows):
    joined = own.Concatenate()(rows)
    inner = own.BatchNormalization(name="norm")(own.Dense(joined.shape[-1], name="inner")(joined))
    return own.Concatenate()([own.Add()([inner, joined]), own.Dense(2, name="side")(joined)])


def with_logs(own, rows):
    logs = [keras.ops.log(row) for row in rows]
    return own.Concatenate()([*rows, *logs] if len(rows) == 2 else [*logs, *rows])


def unnamed_towers(own, rows):
    towers = [own.BatchNormalization()(own.Dense(3, "tanh")(row)) for row in rows]
    return own.Dense(3, "tanh")(own.Dense(3, "tanh")(own.Concatenate()(towers)))


def low_rank(own, rows):
    output = (layer := own.Dense(3, name="hidden"))(own.Concatenate()(rows))
    layer.enable_lora(2)
    return output


def model_of(body, *features, library=keras, optimizer="adagrad"):
    own = library.layers
    ids = {name: library.Input((), dtype="int64", name=name) for name in features}
    rows = [own.Embedding(5, 2, name=f"{name}_table")(ids[name]) for name in features]
    model = library.Model(ids, own.Dense(1, name="click")(body(own, rows)))
    for weight in model.weights:
        weight.assign(np.random.uniform(0.5, 1.5, weight.shape).astype("float32"))
    model.compile(optimizer, "mse")
    return model


def predictions(model):
    return model({name: IDS[name] for name in model.input}).numpy()


@pytest.mark.parametrize(
    "body",
    [plain, normalized, nested, stacked, crossed, with_pairs]
    + [attending, residual, with_logs, unnamed_towers, low_rank],
)
def test_a_new_feature_and_a_new_order_change_no_prediction(connect, cluster, tmp_path, body):
    client = connect(cluster, variable_partitioner=partitioner(2))
    with client.strategy.scope():
        monday, tuesday = model_of(body, "ad", "user"), model_of(body, "user", "geo", "ad")
    client.checkpoint(tmp_path, model=monday).save()
    report = client.warm_start(tmp_path, model=tuesday)
    np.testing.assert_allclose(predictions(tuesday), predictions(monday), 1e-4)
    assert len(report.not_found) == (7 if body is unnamed_towers else 1)
    assert list(report.skipped) == ["model/optimizer/learning_rate"]


def test_tf_keras_carries_a_dense_layer_over_too(connect, cluster, tmp_path):
    import tf_keras

    client = connect(cluster, variable_partitioner=partitioner(2))
    with client.strategy.scope():
        monday, tuesday = (
            model_of(normalized, *features, library=tf_keras)
            for features in (["ad", "user"], ["geo", "user", "ad"])
        )
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    np.testing.assert_allclose(predictions(tuesday), predictions(monday), 1e-5)


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.parametrize("today", [["user", "ad"], ["geo", "user", "ad"], ["geo", "ad"]])
def test_with_no_names_at_all_the_keys_of_the_inputs_tell_the_features(
    client, tmp_path, library, today
):
    library = pytest.importorskip(library)

    def make(features):
        ids = {name: library.Input((), dtype="int64") for name in features}
        tables = {name: library.layers.Embedding(5, 2) for name in features}
        joined = library.layers.Concatenate()([tables[name](ids[name]) for name in features])
        return library.Model(ids, library.layers.Dense(1)(library.layers.Dense(2)(joined))), tables

    with client.strategy.scope():
        (monday, tables), (tuesday, _) = make(["ad", "user"]), make(today)
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    if "user" not in today:
        tables["user"].set_weights([np.zeros((5, 2))])
    np.testing.assert_allclose(predictions(tuesday), predictions(monday), 1e-5, 1e-7)


def test_the_numbers_that_tf_keras_gives_to_inputs_are_no_names(client, tmp_path):
    import tf_keras

    def make(tables):
        price, ids = tf_keras.Input((3,)), tf_keras.Input((), dtype="int64")
        rows = [tf_keras.layers.Embedding(5, 2, name=name)(ids) for name in tables]
        joined = tf_keras.layers.Concatenate()([*rows, price])
        return tf_keras.Model([price, ids], tf_keras.layers.Dense(1)(joined))

    with client.strategy.scope():
        monday, tuesday = make(["ad"]), make(["geo", "ad"])
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    given = [np.ones((8, 3), "float32"), IDS["ad"]]
    np.testing.assert_allclose(tuesday(given), monday(given), 1e-5)


def test_tensors_of_unknown_rank_and_outputs_that_are_none_can_be_saved(client, tmp_path):
    import tf_keras

    class Pair(tf_keras.layers.Layer):
        def call(self, x):
            return x, None

    def make():
        x = tf_keras.Input((2, 1))
        flat = tf.reshape(tf.squeeze(Pair()(x)[0]), [-1, 2])
        return tf_keras.Model(x, tf_keras.layers.Dense(1)(flat))

    with client.strategy.scope():
        first, second = make(), make()
    client.checkpoint(tmp_path, model=first).save()
    assert client.checkpoint(tmp_path, model=second).restore()
    np.testing.assert_equal(second.get_weights(), first.get_weights())


def test_attention_over_stacked_features_keeps_its_weights(client, tmp_path):
    def body(own, rows):
        stack = keras.ops.stack(rows, 1)
        return own.Flatten()(stack + own.MultiHeadAttention(1, 5, name="heads")(stack, stack))

    with client.strategy.scope():
        monday, tuesday = model_of(body, "ad", "user", "site"), model_of(body, "site", "ad", "user")
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    np.testing.assert_allclose(predictions(tuesday), predictions(monday), 1e-4)


def test_the_moving_average_of_what_is_new_starts_at_its_value(connect, cluster, tmp_path):
    client = connect(cluster, variable_partitioner=partitioner(2))
    with client.strategy.scope():
        monday, tuesday = (
            model_of(normalized, *features, optimizer=keras.optimizers.SGD(use_ema=True))
            for features in (["ad", "user"], ["geo", "user", "ad"])
        )
        scramble(monday)

    def averages(model):
        return [each.numpy() for each in model.optimizer._model_variables_moving_average]

    for average, weight in zip(
        monday.optimizer._model_variables_moving_average, monday.trainable_variables, strict=True
    ):
        average.assign(weight.numpy())
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    np.testing.assert_equal(averages(tuesday), [w.numpy() for w in tuesday.trainable_variables])


def test_a_feature_that_takes_the_place_of_another_gets_none_of_its_weights(client, tmp_path):
    with client.strategy.scope():
        monday, tuesday = (model_of(normalized, "ad", other, "user") for other in ("site", "geo"))
        scramble(monday)
    client.checkpoint(tmp_path, model=monday).save()
    fresh = tuesday.get_layer("norm").gamma.numpy()
    report = client.warm_start(tmp_path, model=tuesday)

    def state(model):
        kernel = model.get_layer("hidden").kernel
        slot = model.optimizer._accumulators[model.optimizer._get_variable_index(kernel)]
        return kernel.numpy(), slot.numpy(), model.get_layer("norm").gamma.numpy()

    for now, before, new in zip(state(tuesday), state(monday), [0, 0.1, fresh[2:4]], strict=True):
        before[2:4] = new
        np.testing.assert_equal(now, before)
    assert report.loaded["model/hidden/kernel"] == "by feature; zeros for model/geo_table"


def test_a_removed_feature_leaves_the_others_and_their_sum(client, tmp_path):
    def with_sum(own, rows):
        return own.Concatenate()([own.Add()(rows), *rows])

    with client.strategy.scope():
        monday, tuesday = model_of(with_sum, "ad", "site", "user"), model_of(with_sum, "ad", "user")
    monday.get_layer("site_table").set_weights([np.zeros((5, 2))])
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    np.testing.assert_allclose(predictions(tuesday), predictions(monday), 1e-5)


@pytest.mark.parametrize("name", ["shared", None])
def test_a_shared_table_is_told_apart_by_its_inputs(client, tmp_path, name):
    def make(*features):
        ids = {each: keras.Input((), dtype="int64", name=each) for each in features}
        shared = keras.layers.Embedding(5, 2, name=name)
        joined = keras.layers.Concatenate()([shared(ids[each]) for each in features])
        return keras.Model(ids, keras.layers.Dense(1)(joined))

    with client.strategy.scope():
        monday, tuesday = make("ad", "user"), make("user", "geo", "ad")
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    np.testing.assert_allclose(predictions(tuesday), predictions(monday), 1e-5, 1e-7)


def test_a_restore_follows_a_new_order_of_the_same_features(client, tmp_path):
    with client.strategy.scope():
        first, second = model_of(crossed, "ad", "user"), model_of(crossed, "user", "ad")
    client.checkpoint(tmp_path, model=first).save()
    assert client.checkpoint(tmp_path, model=second).restore()
    np.testing.assert_allclose(predictions(second), predictions(first), 1e-5)


class Projection(keras.Layer):
    """Has one matrix, as a table has."""

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 3), name="kernel")

    def call(self, x):
        return keras.ops.matmul(x, self.kernel)


OPAQUE = {
    "einsum": lambda own, x: own.EinsumDense("ab,bc->ac", 3, name="mix")(x),
    "custom": lambda own, x: Projection(name="mix")(x),
    "slice": lambda own, x: own.Dense(3, name="mix")(x[:, :2]),
    "products": lambda own, x: own.Dense(3, name="mix")(keras.ops.einsum("bi,bj->bij", x, x)),
}


@pytest.mark.parametrize("kind", OPAQUE)
def test_a_layer_that_cannot_be_carried_over_is_logged_or_refused(client, tmp_path, caplog, kind):
    def opaque(own, rows):
        return OPAQUE[kind](own, own.Concatenate()(rows))

    with client.strategy.scope():
        first, second = model_of(opaque, "ad", "user"), model_of(opaque, "user", "ad")
    client.checkpoint(tmp_path, model=first).save()
    with pytest.raises(ValueError, match="has model/mix/kernel in another order"):
        client.checkpoint(tmp_path, model=second).restore()
    assert "model/mix/kernel" in client.warm_start(tmp_path, model=second).skipped
    assert "model/mix/kernel was skipped: the features that its layer reads" in caplog.text
