"""The layers that read concatenated features are carried over feature by feature."""

import keras
import numpy as np
import pytest

from psclient.tests.checkpoints.click_models import scramble
from psclient.tests.models import partitioner

IDS = {name: np.arange(8) * (n + 1) % 5 for n, name in enumerate(["ad", "user", "site", "geo"])}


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


@pytest.mark.parametrize("body", [plain, normalized, nested, stacked, crossed, with_pairs])
def test_a_new_feature_and_a_new_order_change_no_prediction(connect, cluster, tmp_path, body):
    client = connect(cluster, variable_partitioner=partitioner(2))
    with client.strategy.scope():
        monday, tuesday = model_of(body, "ad", "user"), model_of(body, "user", "geo", "ad")
    client.checkpoint(tmp_path, model=monday).save()
    report = client.warm_start(tmp_path, model=tuesday)
    np.testing.assert_allclose(predictions(tuesday), predictions(monday), 1e-4)
    assert report.not_found == ["model/geo_table/embeddings"]
    assert list(report.skipped) == ["model/optimizer/learning_rate"]


def test_tf_keras_carries_a_dense_layer_over_too(client, tmp_path):
    import tf_keras

    with client.strategy.scope():
        monday, tuesday = (
            model_of(normalized, *features, library=tf_keras)
            for features in (["ad", "user"], ["geo", "user", "ad"])
        )
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    np.testing.assert_allclose(predictions(tuesday), predictions(monday), 1e-5)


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


def test_a_shared_table_is_told_apart_by_its_inputs(client, tmp_path):
    def make(*features):
        ids = {name: keras.Input((), dtype="int64", name=name) for name in features}
        shared = keras.layers.Embedding(5, 2, name="shared")
        joined = keras.layers.Concatenate()([shared(ids[name]) for name in features])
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


def test_a_layer_that_cannot_be_carried_over_is_logged_or_refused(client, tmp_path, caplog):
    def opaque(own, rows):
        return own.EinsumDense("ab,bc->ac", 3, name="mix")(own.Concatenate()(rows))

    with client.strategy.scope():
        first, second = model_of(opaque, "ad", "user"), model_of(opaque, "user", "ad")
    client.checkpoint(tmp_path, model=first).save()
    with pytest.raises(ValueError, match="has model/mix/kernel in another order"):
        client.checkpoint(tmp_path, model=second).restore()
    assert "model/mix/kernel" in client.warm_start(tmp_path, model=second).skipped
    assert "model/mix/kernel was skipped: the features that its layer reads" in caplog.text
