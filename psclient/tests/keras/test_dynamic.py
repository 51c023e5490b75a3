"""`DynamicEmbedding` in one process, with no cluster."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient.keras import DynamicEmbedding

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

ODD_IDS = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, -2]


def counter(capacity, **options):
    """A table whose rows start at 1, and to which `count` adds how often it is given each id."""
    return DynamicEmbedding(1, capacity, embeddings_initializer="ones", **options)


def counting_step(layer, optimizer=None):
    optimizer = optimizer or keras.optimizers.SGD(1.0)

    def count(*features):
        with tf.GradientTape() as tape:
            loss = -sum(tf.reduce_sum(layer(ids, training=True)) for ids in features)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    return count


def values(layer, ids):
    return layer(tf.constant(list(ids), tf.int64))[:, 0].numpy().tolist()


@pytest.mark.parametrize(
    ("capacity", "admit_after", "expire_after", "steps"),
    [(12, 1, None, 200), (12, 3, None, 200), (16, 2, 4, 200), (40, 1, 1, 50), (1500, 2, 40, 120)],
)
def test_it_agrees_with_a_dict(capacity, admit_after, expire_after, steps):
    rng = random.Random(capacity)
    layer = counter(capacity, admit_after=admit_after, expire_after=expire_after)
    traced = tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False)
    count, look_up = traced(counting_step(layer)), traced(lambda ids: layer(ids))
    everything = [*ODD_IDS, *(rng.getrandbits(63) for _ in range(3 * capacity))]
    model = {}  # for each id: its last step, its sightings, and its value
    for step in range(steps):
        batch = rng.choices(everything[: rng.choice([8, capacity, None])], k=rng.randrange(9))
        batch += rng.choices(everything, k=capacity // 20)
        count(batch)
        for key in set(batch):
            _, seen, value = model.get(key, (0, 0, 0))
            seen += batch.count(key)
            model[key] = step, seen, (value or 1) + batch.count(key) if seen >= admit_after else 0
        if len(model) > capacity:  # among rows that are equally old, any may go
            held = {key for key, mark in layer.entries.numpy().tolist() if mark}
            gone = [model.pop(key)[0] for key in model.keys() - held]
            assert len(model) == capacity and max(gone) <= min(model.values())[0]
        model = {k: v for k, v in model.items() if step - v[0] < (expire_after or steps)}
        assert values(look_up, everything) == [model.get(key, [0])[-1] for key in everything]
        assert layer.size() == sum(value > 0 for *_, value in model.values())
    assert values(layer, everything) == values(look_up, everything)


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step])
def test_several_features_make_one_step(wrap):
    layer = counter(10, expire_after=2)
    count = wrap(counting_step(layer))
    for features in ([1], [2], [1]), ([3], [3], [3]):
        count(*map(tf.constant, features))
    assert values(layer, [1, 2, 3]) == [3, 2, 4]
    count(*map(tf.constant, ([3], [3], [3])))
    assert values(layer, [1, 2, 3]) == [0, 0, 7]


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.SGD(0.1, momentum=0.5),
        lambda: keras.optimizers.Adagrad(0.1, global_clipnorm=1e3),
        lambda: keras.optimizers.AdamW(0.1, weight_decay=0.1, amsgrad=True),
        lambda: keras.optimizers.Ftrl(0.1),
        lambda: keras.optimizers.RMSprop(0.01),
    ],
)
def test_fit_gives_the_weights_of_a_fixed_table(make):
    ids, found = np.array([0, 1, 1, 2, 1, 0]), []
    data = tf.data.Dataset.from_tensor_slices((ids, np.arange(6.0))).batch(6)
    for table in (
        keras.layers.Embedding(3, 2, "ones"),
        DynamicEmbedding(2, 3, embeddings_initializer="ones"),
    ):
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((), dtype="int64"), table, dense])
        model.compile(make(), "mse", run_eagerly=not isinstance(table, DynamicEmbedding))
        model.fit(data, epochs=3, shuffle=False, verbose=0)
        found.append(table(np.arange(3)))
    np.testing.assert_allclose(*found, rtol=1e-4)


def test_a_reused_row_starts_afresh_and_takes_no_late_update():
    layer, optimizer = counter(1), keras.optimizers.Adagrad(1.0, initial_accumulator_value=3)
    count = counting_step(layer, optimizer)
    count(tf.constant([5] * 50))
    with tf.GradientTape() as tape:
        late = layer(tf.constant([5]), training=True)
    gradients = tape.gradient(late, layer.trainable_weights)
    count(tf.constant([6]))
    optimizer.apply(gradients, layer.trainable_weights)
    assert values(layer, [5, 6]) == pytest.approx([0, 1.5])
    with pytest.warns(UserWarning, match="evicts rows about as fast as it admits"):
        assert layer.size() == 1


def test_a_lookup_inside_another_function_has_a_gradient():
    layer = counter(4)
    look_up = tf.function(lambda ids: layer(ids, training=True))
    with tf.GradientTape() as tape:
        loss = -tf.reduce_sum(look_up(tf.constant([7, -9, 7])))
    weights = layer.trainable_weights
    keras.optimizers.SGD(1.0).apply(tape.gradient(loss, weights), weights)
    assert values(layer, [7, -9]) == [3, 2]


@pytest.mark.parametrize("combiner", [None, "sum", "mean", "sqrtn"])
def test_dense_ragged_and_sparse_strings(combiner):
    seeded = keras.initializers.RandomNormal(seed=1)
    layer = DynamicEmbedding(3, 9, combiner=combiner, embeddings_initializer=seeded)
    a, b = (layer(np.array([word]), training=True)[0].numpy() for word in ("a", ""))
    assert np.all(a != b)
    ragged, zeros = tf.ragged.constant([["a", "", "new"], [], ["", "a", "a"]]), np.zeros(3)
    expected = np.array([[a, b, zeros], [zeros] * 3, [b, a, a]])
    if combiner:
        expected = expected.sum(1) / {"sum": 1, "mean": 3, "sqrtn": 3**0.5}[combiner]
    from_ragged = layer(ragged) if combiner else layer(ragged).to_tensor()
    for rows in from_ragged, layer(ragged.to_sparse()), layer(ragged.to_tensor("new")):
        np.testing.assert_allclose(rows, expected, atol=1e-7)
    assert layer(tf.zeros([0], tf.string), training=True).shape == (0, 3)
    assert layer.size() == 2


@pytest.mark.parametrize("warmed", [False, True])
def test_it_learns_and_evicts_although_training_does_not_reach_it(warmed):
    layer, optimizer = counter(4), keras.optimizers.SGD(1.0)
    if warmed:
        layer(tf.constant([-1]), training=True)

    @tf.function(autograph=False)
    def count(ids):
        with tf.GradientTape() as tape:
            loss = -tf.reduce_sum(layer(ids))
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    for first in range(0, 8, 2):
        count(tf.constant([first, first + 1, first]))
    assert values(layer, range(9)) == [0, 0, 0, 0, 3, 2, 3, 2, 0] and layer.size() == 4


@pytest.mark.parametrize(
    ("ids", "dtype"), [([[7, 9, 0], [0, 0, 0]], "int64"), ([["a", "b", ""], [""] * 3], "string")]
)
def test_padding_gets_no_row_and_is_masked(tmp_path, ids, dtype):
    source, table = keras.Input((None,), dtype=dtype), DynamicEmbedding(2, 9, mask_zero=True)
    mean = counter(9, mask_zero=True, combiner="mean")
    model = keras.Model(source, [keras.layers.GRU(1)(table(source)), mean(source)])
    ids = tf.constant(ids, dtype)
    state, pooled = model(ids, training=True)
    assert table.size() == 2 and pooled.numpy().tolist() == [[1], [0]]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(ids[:, :2])[0], state, atol=1e-6)


@pytest.mark.parametrize(("combiner", "divisor"), [("sum", 1), ("mean", 7), ("sqrtn", 5)])
def test_ids_take_weights(combiner, divisor):
    layer = counter(9, combiner=combiner)
    counting_step(layer)(tf.constant([2]))
    ids, weights = tf.ragged.constant([[1, 2]]), tf.ragged.constant([[3.0, 4.0]])
    for form in "to_tensor", "to_sparse", None:
        given = [getattr(each, form)() if form else each for each in (ids, weights)]
        assert layer(*given, training=True).numpy() == pytest.approx(11 / divisor)


def test_slots_stay_with_their_ids_when_a_loaded_model_gets_weights_back(tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int64"), counter(1)])
    model.compile(keras.optimizers.Adagrad(1.0, initial_accumulator_value=3), "mse")
    counting_step(model, model.optimizer)(tf.constant([1]))
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    weights, count = model.get_weights(), counting_step(model, model.optimizer)
    count(tf.constant([2] * 50))
    model.set_weights(weights)
    count(tf.constant([1]))
    assert values(model, [1, 2]) == [2, 0]


def test_a_row_that_an_old_file_marks_as_fresh_takes_no_slots_from_that():
    layer, optimizer = counter(2), keras.optimizers.Adagrad(1.0, initial_accumulator_value=3)
    optimizer.build(layer.trainable_weights)
    marks = 1 << 22 | 1 << 21 | np.array([0, 1 << 20])
    layer.set_weights([np.ones((2, 1)), np.stack([[5, 6], marks], 1), np.zeros((1, 4))])
    optimizer.variables[-1].assign([[15.0], [15.0]])
    counting_step(layer, optimizer)(tf.constant([5, 6]))
    assert values(layer, [5, 6]) == [1.25, 1.5]


def test_new_rows_follow_the_initializer():
    rows = DynamicEmbedding(8, 5000)(tf.range(5000), training=True).numpy()
    assert len(np.unique(rows, axis=0)) > 4950
    assert np.abs(rows).max() <= 0.05 and rows.std() == pytest.approx(0.1 / 12**0.5, rel=0.05)


def test_weights_can_be_put_back_and_a_frozen_layer_admits_nothing():
    layer = counter(2)
    count = counting_step(layer)
    count(tf.constant([1, 2, 2]))
    weights = layer.get_weights()
    count(tf.constant([3, 4]))
    layer.set_weights(weights)
    layer.trainable = False
    layer(tf.constant([9]), training=True)
    assert values(layer, [1, 2, 3, 9]) == [2, 3, 0, 0]


def test_too_many_ids_are_refused_and_nothing_is_lost():
    layer = counter(3, name="ads")
    count = counting_step(layer)
    count(tf.constant([1, 2]))
    for features in [[2, 7, 8, 9]], [[1, 2], [8, 9]]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="more different ids than ads"):
            counting_step(layer)(*map(tf.constant, features))
    count(tf.constant([3]))
    assert values(layer, [1, 2, 3]) == [2, 2, 2]


def test_mistakes_are_named():
    for name, value in {
        "capacity": 0,
        "admit_after": 2**20,
        "expire_after": 0,
        "combiner": "max",
    }.items():
        with pytest.raises(ValueError, match=f"{name} must be"):
            DynamicEmbedding(**{"output_dim": 2, "capacity": 5, name: value})
    layer = counter(5)
    with pytest.raises(TypeError, match="not float32"):
        layer(tf.constant([1.0]))
    for optimizer in keras.optimizers.Nadam(), keras.optimizers.SGD(use_ema=True):
        with pytest.raises(ValueError, match="cannot train the DynamicEmbedding"):
            counting_step(layer, optimizer)(tf.constant([1]))
    with pytest.raises(ValueError, match="must come from its lookups"):
        keras.optimizers.SGD().apply([tf.ones([5, 1])], layer.trainable_weights)


def test_a_subclassed_model_that_keeps_its_tables_in_a_dict_is_exported(tmp_path):
    class Tower(keras.Model):
        def __init__(self):
            super().__init__()
            self.tables = {name: counter(20) for name in "ab"}

        def call(self, ids, training=False):
            return self.tables["a"](ids) + 2 * self.tables["b"](ids, training=False)

    model, ids = Tower(), tf.constant([5, 6, 7], tf.int64)
    model.tables["b"](ids[:1], training=True)
    model(ids[:2], training=True)
    model.export(tmp_path, verbose=False, input_signature=[tf.TensorSpec([None], tf.int64)])
    loaded = tf.saved_model.load(tmp_path)
    assert loaded.serve(ids)[:, 0].numpy().tolist() == [3, 1, 0]
