"""Everything is saved, and each value goes back to the variable that it came from."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.checkpoints.click_models import (
    Listed,
    batch,
    functional,
    scramble,
    state_of,
    table,
    train,
)
from psclient.tests.models import partitioner

layers, optimizers = keras.layers, keras.optimizers
AD_USER, USER_AD = {"ad": 8, "user": 8}, {"user": 8, "ad": 8}
pytestmark = [
    pytest.mark.shared_client,
    pytest.mark.filterwarnings("error::UserWarning:psclient.checkpoints"),
]


def multi():
    pytest.importorskip("keras", "3.15")  # the first with MultiOptimizer
    by_name = optimizers.OptimizerMap(optimizers.Adam(), {".*emb.*": optimizers.Adagrad()})
    return optimizers.MultiOptimizer(by_name)


class Untracked(layers.Layer):
    """Has a weight and a layer that TensorFlow's graph of objects misses, and two seeds."""

    def __init__(self):
        super().__init__()
        self.add_weight((3,))
        self.seeds = keras.random.SeedGenerator()
        self.in_a_set = {layers.Dense(2)}
        next(iter(self.in_a_set)).build((None, 2))
        self.dropout = layers.Dropout(0.5)

    def call(self, x):
        return x


@pytest.mark.parametrize(
    "optimizer",
    [
        multi,
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(amsgrad=True)),
        lambda: optimizers.Nadam(use_ema=True),
    ],
    ids=["multi", "loss scale", "moving average"],
)
def test_all_the_state_of_a_model_and_its_optimizers_is_restored(
    connect, cluster, tmp_path, optimizer
):
    def make():
        stack = [layers.Embedding(5, 2), Untracked(), layers.BatchNormalization(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((), dtype="int64"), *stack])
        model.compile(optimizer(), "mse")
        return model

    client = connect(cluster, variable_partitioner=partitioner(2))
    with client.strategy.scope():
        first, second = make(), make()  # so Keras's names differ, and one optimizer is not built
        scramble(first)
    client.checkpoint(tmp_path, model=first).save()
    assert client.checkpoint(tmp_path, model=second).restore()
    np.testing.assert_equal(state_of(second), state_of(first))


def test_an_optimizer_that_is_built_later_gets_its_slots_before_its_first_step(client, tmp_path):
    def run(action):
        with client.strategy.scope():
            model, optimizer = functional(AD_USER), multi()

        def step():
            weights = model.trainable_variables
            optimizer.apply([tf.ones(weight.shape) for weight in weights], weights)

        scheduled = tf.function(lambda: client.strategy.run(step))
        checkpointer = client.checkpoint(tmp_path, model=model, optimizer=optimizer)
        action(checkpointer, lambda: client.schedule(scheduled).fetch())
        return [variable.numpy() for variable in (*model.weights, *optimizer.variables)]

    expected = run(lambda checkpointer, step: (step(), checkpointer.save(), step()))
    np.testing.assert_equal(
        run(lambda checkpointer, step: (checkpointer.restore(), step())), expected
    )


def test_a_variable_that_cannot_be_saved_is_named(client, tmp_path):
    with client.strategy.scope():
        layer = layers.Layer()
        layer.add_weight((1,), name="odd")._value = None
    with pytest.raises(ValueError, match="Cannot save layer/odd"):
        client.checkpoint(tmp_path, layer=layer).save()
    assert not tf.train.latest_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["emb_{}", None], ids=["named tables", "named inputs"])
def test_tables_in_another_order_keep_their_own_values_and_slots(connect, cluster, tmp_path, name):
    client = connect(cluster, variable_partitioner=partitioner(2))
    with client.strategy.scope():
        first, second = functional(AD_USER, name=name), functional(USER_AD, name=name)
        scramble(first)
    client.checkpoint(tmp_path, model=first).save()
    assert client.checkpoint(tmp_path, model=second).restore()
    ids = {"ad": np.arange(8), "user": np.arange(8)[::-1].copy()}
    np.testing.assert_allclose(second(ids), first(ids), 1e-5)
    for feature in AD_USER if name else ():
        np.testing.assert_equal(table(second, feature), table(first, feature))


def test_named_variables_in_a_list_keep_their_own_values(client, tmp_path):
    with client.strategy.scope():
        a, b, c = (tf.Variable([n], name=f"table_{n}") for n in range(3))
    client.checkpoint(tmp_path, tables=[a, b]).save()
    a.assign([7]), b.assign([7])
    assert client.checkpoint(tmp_path, tables=[b, a]).restore()
    assert (a.numpy(), b.numpy()) == ([0], [1])
    with pytest.raises(ValueError, match="no value for tables/table_2. It has tables/table_1"):
        client.checkpoint(tmp_path, tables=[a, c]).restore()


def test_a_table_never_gets_the_values_of_the_one_that_it_replaces(client, tmp_path):
    with client.strategy.scope():
        first, second = functional(AD_USER), functional({"ad": 8, "geo": 8})
    client.checkpoint(tmp_path, model=first).save()
    before = state_of(second)
    with pytest.raises(ValueError, match="no value for model/emb_geo/embeddings.*warm_start"):
        client.checkpoint(tmp_path, model=second).restore()
    np.testing.assert_equal(state_of(second), before)


@pytest.mark.slow
def test_a_model_that_is_not_built_is_restored_as_it_is_built_or_refused(client, tmp_path):
    class Pair(keras.Model):
        def __init__(self, *names):
            super().__init__()
            self.left, self.right = (layers.Embedding(8, 2, name=name) for name in names)

        def call(self, ids):
            return self.left(ids) - self.right(ids)

    with client.strategy.scope():
        first, same, swapped = Pair("ad", "user"), Pair("ad", "user"), Pair("user", "ad")
        expected = first(np.arange(8)).numpy()
    client.checkpoint(tmp_path, model=first).save()
    with pytest.raises(ValueError, match="in the place of model/user. Build the model"):
        client.checkpoint(tmp_path, model=swapped).restore()
    assert client.checkpoint(tmp_path, model=same).restore()
    with client.strategy.scope():
        np.testing.assert_equal(same(np.arange(8)).numpy(), expected)


@pytest.mark.slow
def test_tables_in_a_list_are_restored_by_name_before_the_first_step(client, tmp_path):
    with client.strategy.scope():
        first, swapped = Listed(AD_USER), Listed(USER_AD)
    train(client, first, *AD_USER)
    client.checkpoint(tmp_path, model=first).save()
    train(client, first, *AD_USER)
    assert client.checkpoint(tmp_path, model=swapped).restore()
    train(client, swapped, *AD_USER)
    for feature in AD_USER:
        np.testing.assert_allclose(table(swapped, feature), table(first, feature), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_names_that_keras_makes_and_those_made_from_them_do_not_break_a_resume(
    client, tmp_path, library
):
    k = pytest.importorskip(library)

    def make(model_name):
        x = inputs = k.Input((2, 2))
        x = k.layers.Bidirectional(k.layers.GRU(1))(x)
        for _ in range(2):
            dense = k.layers.Dense(2)
            x = k.layers.BatchNormalization(name=f"{dense.name}_norm")(dense(x))
        return k.Model(inputs, k.Sequential([k.layers.Dense(2)])(x), name=model_name)

    with client.strategy.scope():
        first, second = make("monday"), make("tuesday")
    first.set_weights([np.random.uniform(size=w.shape) for w in first.get_weights()])
    client.checkpoint(tmp_path, model=first, weights=list(first.weights)).save()
    assert client.checkpoint(tmp_path, model=second, weights=list(second.weights)).restore()
    np.testing.assert_equal(second.get_weights(), first.get_weights())


def test_a_variable_of_another_type_changes_nothing(client, tmp_path):
    with client.strategy.scope():
        a, narrow, wide = tf.Variable(1), tf.Variable(1.0), tf.Variable(1.0, dtype=tf.float64)
    client.checkpoint(tmp_path, a=a, b=narrow).save()
    a.assign(2)
    with pytest.raises(ValueError, match="has b as float32, but the variable is float64"):
        client.checkpoint(tmp_path, a=a, b=wide).restore()
    assert a.numpy() == 2


class Holder(keras.Model):
    """A built model with the given attributes."""

    def __init__(self, **attributes):
        super().__init__()
        for name, held in attributes.items():
            setattr(self, name, held)
        for layer in self._flatten_layers(include_self=False):
            layer.build((None,))
        self.built = True
        self.compile("adagrad", "mse")


def test_attributes_and_keys_tell_tables_apart(client, tmp_path):
    def embedding(name=None):
        return layers.Embedding(4, 2, name=name)

    def by_key(*keys):
        return {key: tf.Variable(float(key)) for key in keys}

    with client.strategy.scope():
        first = Holder(a=embedding("t"), b=embedding("t"), c={"x": {"ad": embedding()}})
        same = Holder(c={"x": {"ad": embedding()}}, b=embedding("t"), a=embedding("t"))
        other = Holder(a=embedding("t"), b=embedding("t"), c={"x": {"geo": embedding()}})
        scramble(first)
        client.checkpoint(tmp_path, model=first, keyed=by_key("1", "2")).save()
        assert client.checkpoint(tmp_path, model=same).restore()
        for name in "ab":
            np.testing.assert_equal(*(getattr(m, name).get_weights() for m in (first, same)))
        with pytest.raises(ValueError, match="no value for model/c/x/geo/embeddings"):
            client.checkpoint(tmp_path, model=other).restore()
        with pytest.raises(ValueError, match="no value for keyed/3"):
            client.checkpoint(tmp_path, keyed=by_key("2", "3")).restore()


def test_a_frozen_table_that_is_new_or_a_table_that_is_gone_is_an_error(client, tmp_path):
    with client.strategy.scope():
        first, second = functional(AD_USER), functional({"ad": 8, "geo": 8})
    frozen = second.get_layer("emb_geo")
    frozen.trainable, before = False, frozen.get_weights()
    client.checkpoint(tmp_path, model=first).save()
    with pytest.raises(ValueError, match="no value for model/emb_geo/embeddings"):
        client.checkpoint(tmp_path, model=second).restore()
    np.testing.assert_equal(frozen.get_weights(), before)
    with client.strategy.scope():
        smaller = functional({"ad": 8})
    with pytest.raises(ValueError, match="has model/emb_user/embeddings, which this model lacks"):
        client.checkpoint(tmp_path, model=smaller).restore()


def test_tensorflows_own_state_inside_listed_layers_is_saved_by_name(client, tmp_path):
    class Hashed(layers.Layer):
        def __init__(self, names):
            super().__init__()
            with tf.device("/job:ps/task:0"):
                make = tf.lookup.experimental.MutableHashTable
                self.ids = [make(tf.int32, tf.int32, -1, name=name) for name in names]
            self.count, self.random = tf.Variable(0), tf.random.Generator.from_seed(1)
            self.scale = self.add_weight((1,), name=f"{self.name}_scale")

    with client.strategy.scope():
        first, second = (Holder(features=[Hashed(names)]) for names in (AD_USER, USER_AD))
    (saved,), (restored,) = first.features, second.features
    saved.ids[0].insert(1, 7), saved.count.assign(3), saved.random.reset_from_seed(5)
    client.checkpoint(tmp_path, model=first).save()
    assert client.checkpoint(tmp_path, model=second).restore()
    assert [int(ids.lookup(tf.constant(1))) for ids in restored.ids] == [-1, 7]
    for part in (lambda x: x.count, lambda x: x.random.state, lambda x: x.scale):
        np.testing.assert_equal(part(restored).numpy(), part(saved).numpy())


@pytest.mark.parametrize("writer", ["psclient", "format 1"])
def test_tf_keras_tables_in_another_order_keep_their_values_and_slots(client, tmp_path, writer):
    import tf_keras

    def make(*numbers):
        ids = tf_keras.Input((), dtype="int64")
        rows = [tf_keras.layers.Embedding(4, 2, name=f"table_{n}")(ids) for n in numbers]
        model, optimizer = tf_keras.Model(ids, rows), tf_keras.optimizers.Adagrad()
        optimizer.build(model.trainable_variables)
        return {"model": model, "optimizer": optimizer}

    def variables(made):
        every = *made["model"].weights, *made["optimizer"].variables[1:]
        return sorted(every, key=lambda variable: variable.name)

    with client.strategy.scope():
        first, second = make(1, 2), make(2, 1)
    for number, variable in enumerate(variables(first)):
        variable.assign(tf.fill([4, 2], float(number)))
    if writer == "psclient":
        client.checkpoint(tmp_path, **first).save()
    else:
        tf.train.CheckpointManager(tf.train.Checkpoint(**first), tmp_path, 1).save()
    assert client.checkpoint(tmp_path, **second).restore()
    assert [variable.numpy()[0, 0] for variable in variables(second)] == [0, 1, 2, 3]


def test_values_for_what_is_not_built_are_in_each_new_checkpoint(client, tmp_path):
    with client.strategy.scope():
        first, second, third = (Listed(AD_USER) for _ in range(3))
        first(batch(*AD_USER))
        scramble(first)
    client.checkpoint(tmp_path, model=first).save()
    client.checkpoint(tmp_path, model=second).restore()
    checkpointer = client.checkpoint(tmp_path, keep=1, model=second)
    checkpointer.save(), checkpointer.save()
    with client.strategy.scope():  # in the client, and with no step on the cluster
        np.testing.assert_equal(second(batch(*AD_USER)).numpy(), first(batch(*AD_USER)).numpy())
    checkpointer = client.checkpoint(tmp_path, model=third)
    assert checkpointer.restore()
    checkpointer.close()
    psclient.keras.Trainer(third, client).evaluate(batch(*AD_USER), np.ones(4), verbose=0)
    for feature in AD_USER:
        np.testing.assert_equal(table(third, feature), table(first, feature))


@pytest.mark.filterwarnings("ignore::UserWarning:keras")
def test_a_layer_that_is_built_later_and_has_no_value_is_an_error_each_time(client, tmp_path):
    with client.strategy.scope():
        first, second = Listed(AD_USER), Listed(["ad", "user", "geo"])
        first(batch(*AD_USER))
    client.checkpoint(tmp_path, model=first).save()
    client.checkpoint(tmp_path, model=second).restore()
    for _ in range(2):
        with pytest.raises(Exception, match="no value for model/emb_geo/embeddings"):
            with client.strategy.scope():
                second(batch("ad", "user", "geo"))


class Lazy(tf.Module):
    def __call__(self):
        if not hasattr(self, "late"):
            self.late = tf.Variable(1.0, trainable=False)
        return self.late + 0


def test_a_variable_that_a_trace_makes_needs_a_value_unless_it_had_none(client, tmp_path):
    def run(module):
        return client.schedule(tf.function(lambda: module())).fetch()

    count, unbuilt = tf.Variable(0), Lazy()
    client.checkpoint(tmp_path / "before", count=count, module=Lazy()).save()
    assert client.checkpoint(tmp_path / "before", count=count, module=unbuilt).restore()
    assert run(unbuilt) == 1
    assert client.checkpoint(tmp_path / "before", count=count, module=unbuilt).restore()
    client.checkpoint(tmp_path / "without", count=count).save()
    assert client.checkpoint(tmp_path / "without", count=count, module=(new := Lazy())).restore()
    with pytest.raises(ValueError, match="no value for module/late"):
        run(new)


def test_another_kind_of_optimizer_is_an_error(client, tmp_path):
    with client.strategy.scope():
        first, second = functional(AD_USER, "adagrad"), functional(AD_USER, "adam")
        scramble(first), scramble(second)
    client.checkpoint(tmp_path, model=first).save()
    with pytest.raises(ValueError, match="Adam.momentums, since it was saved with Adagrad"):
        client.checkpoint(tmp_path, model=second).restore()


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_chosen_name_is_honoured_although_it_looks_automatic(client, tmp_path, library):
    k = pytest.importorskip(library)

    def make(*names, value=0):
        ids = k.Input((), dtype="int64")
        tables = [k.layers.Embedding(2, 1, name=name) for name in names]
        model = k.Model(ids, [each(ids) for each in tables])
        for number, each in enumerate(tables):
            each.set_weights([np.full((2, 1), value and value + number)])
        return model

    with client.strategy.scope():
        for _ in range(3):
            k.layers.Embedding(1, 1)  # so that Keras has made up such names too
        first = make("embedding", "embedding_1", "embedding_2", value=10)
        swapped = make("embedding_2", "embedding", "embedding_1")
        other = make("embedding", "embedding_1", "embedding_9")
    client.checkpoint(tmp_path, model=first).save()
    assert client.checkpoint(tmp_path, model=swapped).restore()
    assert [rows[0, 0] for rows in swapped.get_weights()] == [12, 10, 11]
    with pytest.raises(ValueError, match="no value for model/embedding_9/embeddings"):
        client.checkpoint(tmp_path, model=other).restore()
    assert client.warm_start(tmp_path, model=other).not_found == ["model/embedding_9/embeddings"]
    assert [rows[0, 0] for rows in other.get_weights()] == [10, 11, 0]


def test_a_clone_or_a_loaded_file_matches_the_model_with_made_up_names(client, tmp_path):
    with client.strategy.scope():
        first, second = (functional(AD_USER, name=None, hidden=[2, 2]) for _ in range(2))
        second.save(tmp_path / "model.keras")
        others = keras.models.clone_model(second), keras.models.load_model(tmp_path / "model.keras")
    client.checkpoint(tmp_path / "saved", model=first).save()
    for other in others:
        client.warm_start(tmp_path / "saved", model=other)
        np.testing.assert_equal(other.get_weights(), first.get_weights())
        assert client.checkpoint(tmp_path / "saved", model=other).restore()
