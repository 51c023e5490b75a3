"""Rows that a model concatenates are joined by the store, and train as they do in plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient.graphs import store_operands
from psclient.tests.keras.model_pairs import assert_close, assert_same_fit

layers = keras.layers
ROWS = 7


@pytest.fixture
def steps(monkeypatch):
    """For each step that is made: its ops' kinds, and how many accesses of each turn are joined."""

    def record(flow, made):
        simplify(flow, made)
        joined = [sum(bool(use.access.columns) for use in uses) for uses in made.values()]
        found.append(({node.kind for node in flow.nodes()}, joined))

    found, simplify = [], store_operands.simplify
    monkeypatch.setattr(store_operands, "simplify", record)
    return found


def rows_of(ids, column, width, flatten=False):
    own = ids[:, column : column + 1] if flatten else ids[:, column]
    rows = layers.Embedding(ROWS, width)(own)
    return layers.Flatten()(rows) if flatten else rows


def many_tables(ids):
    """TensorFlow cuts the gradient of more than 16 pieces in another way."""
    rows = [rows_of(ids, n % 4, 1 + n % 3, flatten=n == 5) for n in range(17)]
    return [*rows[:9], layers.Dense(2)(keras.ops.cast(ids, "float32")), *rows[9:]]


def few_tables(ids):
    return [rows_of(ids, 0, 3), rows_of(ids, 1, 17, flatten=True), rows_of(ids, 2, 2)]


def nested(ids):
    return [layers.Concatenate()(few_tables(ids)), layers.Dense(2)(keras.ops.cast(ids, "float32"))]


def rows_with_other_uses(ids):
    """Only the last two have one row for each example, and go nowhere else."""
    used_twice, shared = rows_of(ids, 0, 2), layers.Embedding(ROWS, 2)
    bag = layers.Flatten()(layers.Embedding(ROWS, 2)(ids))
    others = [shared(ids[:, 1]), bag, used_twice * shared(ids[:, 2])]
    return [used_twice, *others, rows_of(ids, 2, 4), rows_of(ids, 3, 1)]


@pytest.mark.parametrize(
    ("pieces", "examples", "joined"),
    [
        (many_tables, 13, 17),
        (few_tables, 13, 3),
        (nested, 12, 3),
        (rows_with_other_uses, 13, 2),
    ],
)
def test_a_concatenation_trains_as_in_plain_keras(solo, steps, pieces, examples, joined):
    """With 13 examples, tracing cannot tell a batch's size."""

    def make():
        ids = keras.Input((4,), dtype="int32")
        model = keras.Model(ids, layers.Dense(1)(layers.Concatenate()(pieces(ids))))
        model.compile(keras.optimizers.Adagrad(0.1), "mse")
        return model

    chance = np.random.default_rng(0)
    x, y = chance.integers(-ROWS, ROWS, (examples, 4), np.int32), chance.random(examples, "float32")
    local, _, trainer = assert_same_fit(solo(), make, x, y, batch_size=6, eager=True)
    assert_close(trainer.predict(x, verbose=0), local(x).numpy())
    (kinds, trained), *_, (_, predicted) = steps
    assert trained == [joined, joined] and predicted == [joined]
    assert "SplitV" not in kinds and ("SelectV2" not in kinds or pieces is rows_with_other_uses)


def test_a_concatenation_of_rows_below_rows_is_left_alone(solo, steps):
    with (client := solo()).strategy.scope():
        tables = [layers.Embedding(ROWS, 2) for _ in range(2)]
        for table in tables:
            table.build()

    def look_up(ids):
        return tf.concat([table(ids) for table in tables], 0)

    ids = tf.constant([1, -1])
    assert_close(client.schedule(tf.function(look_up), (ids,)).fetch(), look_up(ids).numpy())
    assert [joined for _, joined in steps] == [[0]]


def test_a_check_of_the_ids_still_comes_before_their_lookup(solo, steps):
    with (client := solo()).strategy.scope():
        table = keras.Variable(np.eye(ROWS, dtype="float32")).value

    @tf.function
    def look_up(ids):
        with tf.control_dependencies([tf.debugging.Assert(ids[0] < ROWS, ["my own check"])]):
            wrapped = tf.identity(tf.where(ids < 0, ids + ROWS, ids))
        return tf.gather(table, wrapped)

    with pytest.raises(tf.errors.InvalidArgumentError, match="my own check"):
        client.schedule(look_up, (tf.constant([ROWS]),))
        client.join()
    assert "SelectV2" in steps[0][0]
