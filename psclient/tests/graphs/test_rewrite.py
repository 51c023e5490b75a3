"""Rewriting makes Keras 3 right under concurrency, and changes nothing that runs alone."""

import uuid

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from psclient.graphs.dataflow import Dataflow
from psclient.graphs.rewrite import rewrite
from psclient.tests.support import loopback_bytes

pytestmark = pytest.mark.shared_client
# A program is a list of statements on two variables and three registers, all of four integers.
VARIABLE, REGISTER = st.integers(0, 1), st.integers(0, 2)
NESTED = ["call", "loop", "branch", "lock"]
SIMPLE = st.one_of(
    st.tuples(st.sampled_from(["read", "update", "bump", "add", "subtract"]), VARIABLE, REGISTER),
    st.tuples(st.sampled_from(["assign sum", "assign difference"]), VARIABLE, REGISTER, REGISTER),
    st.tuples(st.just("add loosely"), VARIABLE, REGISTER),
    st.tuples(st.just("gather"), REGISTER, REGISTER),
    st.tuples(st.just("look up"), VARIABLE, REGISTER),
)
PROGRAMS = st.recursive(
    st.lists(SIMPLE, min_size=1, max_size=4),
    lambda body: st.lists(
        SIMPLE | st.tuples(st.sampled_from(NESTED), body),
        min_size=2,
        max_size=5,
    ),
    max_leaves=3,
)


def interpret(program, variables, registers):
    r = list(registers)
    for kind, *operands in program:
        if kind in NESTED:
            r = list(nested(kind, operands[0], variables, r))
            continue
        a, b, *c = operands
        v = variables[a % 2]
        if kind == "read":
            r[b] = v.read_value()
        elif kind == "update":
            v.assign_add(r[b])
        elif kind == "bump":
            v.assign(1 + v.read_value())
        elif kind == "add":
            v.assign(v.read_value() + r[b])
        elif kind == "add loosely":  # one or four numbers, under a static shape of four
            loose = r[b][: 1 + 3 * (r[b][0] % 2)]
            loose.set_shape([4])
            v.assign(v.read_value() + loose)
            variables[1 - a].assign_add(r[b])  # which travels in the same parcel
        elif kind == "subtract":
            v.assign(v.read_value() - r[b])
        elif kind == "assign sum":
            v.assign(r[b] + r[c[0]])
        elif kind == "assign difference":
            v.assign(r[b] - r[c[0]])
        elif kind == "gather":
            r[a] = tf.gather(r[a], r[b] % 4)
        else:
            r[b] = tf.gather(v.read_value(), r[b] % 4)
    return r


def nested(kind, program, variables, registers):
    def body(*r):
        return interpret(program, variables, r)

    if kind == "call":
        return tf.function(body, autograph=False)(*registers)
    if kind == "lock":
        with tf.init_scope(), tf.device(variables[0].device):
            section = tf.CriticalSection(shared_name=uuid.uuid4().hex)  # or all would be one lock
        return section.execute(lambda: body(*registers), exclusive_resource_access=False)
    if kind == "branch":
        return tf.cond(registers[0][0] % 2 == 0, lambda: body(*registers), lambda: list(registers))
    state = tf.constant(0), *registers
    return tf.while_loop(lambda i, *_: i < 2, lambda i, *r: (i + 1, *body(*r)), state)[1:]


def traced(program, variables):
    fn = tf.function(lambda *r: interpret(program, variables, r), autograph=False)
    return fn.get_concrete_function(*[tf.TensorSpec([4], tf.int64)] * 3)


@pytest.mark.slow
def test_rewritten_and_original_functions_agree(solo):
    client, start = solo(), np.int64([[1, 2, 3, 5], [7, 4, 6, 9]])
    registers = [tf.constant(row, tf.int64) for row in ([2, 0, 3, 1], [5, 6, 8, 7], [1, 1, 0, 2])]
    local = [tf.Variable(row) for row in start]
    with client.strategy.scope():
        remote = [tf.Variable(row) for row in start]
    changed = []

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=50,
        suppress_health_check=list(HealthCheck),
    )
    @given(PROGRAMS)
    @example([("read", 0, 0), ("update", 0, 1), ("assign sum", 0, 0, 2)])  # a write in between
    @example([("read", 0, 0), ("update", 0, 1), ("gather", 0, 2)])  # the lookup must precede it
    @example([("read", 0, 0), ("update", 0, 1), ("read", 0, 2), ("gather", 0, 2)])  # but cannot
    @example([("read", 0, 0), ("loop", [("assign sum", 0, 0, 1)])])  # read once, used twice
    @example([("loop", [("add", 0, 1), ("branch", [("look up", 0, 2), ("bump", 1, 0)])])])
    @example([("read", 1, 1), ("call", [("assign difference", 1, 2, 1)])])
    @example([("add loosely", 0, 0), ("lock", [("add loosely", 1, 1), ("read", 0, 0)])])
    @example([("lock", [("read", 0, 0)]), ("gather", 0, 2), ("loop", [("lock", [("bump", 0, 0)])])])
    @example([("look up", 0, 2), ("assign difference", 0, 1, 1), ("branch", [("bump", 0, 2)])])
    def agree(program):
        for variable, row in zip([*local, *remote], [*start, *start], strict=True):
            variable.assign(row)
        expected = traced(program, local)(*registers)
        function = traced(program, remote)
        np.testing.assert_array_equal(client.schedule(function, registers).fetch(), expected)
        np.testing.assert_array_equal([v.numpy() for v in remote], [v.numpy() for v in local])
        changed.append(rewrite(Dataflow.of(function)))

    agree()
    assert sum(changed) > len(changed) / 3


@pytest.mark.parametrize("holder", NESTED)
@pytest.mark.parametrize("in_a_call", [False, True])
def test_a_body_waits_for_earlier_writes_though_it_needs_none_of_their_results(
    client, holder, in_a_call
):
    start = np.int64([1, 2, 3, 5])
    with client.strategy.scope():
        variable = tf.Variable(start)

    def later(taken, rows):
        def bump():
            variable.assign_add([1] * 4)
            return rows

        if holder == "branch":
            return tf.cond(taken, bump, lambda: rows)
        return nested(holder, [("bump", 0, 0)], [variable] * 2, [rows] * 3)[0]

    inner = tf.function(lambda taken, ids: later(taken, ids + 1), autograph=False)

    @tf.function(autograph=False)
    def step(taken, ids):
        rows = tf.gather(variable.read_value(), ids)
        variable.assign(ids - ids)
        return inner(taken, ids) if in_a_call else later(taken, rows)

    for _ in range(20):
        variable.assign(start)
        client.schedule(step, (tf.constant(True), tf.range(4, dtype=tf.int64)), worker=0).fetch()
        assert variable.numpy().tolist() == [2 if holder == "loop" else 1] * 4


@pytest.mark.parametrize("use", [("gather", 0, 2), ("assign sum", 0, 0, 1)])
@pytest.mark.parametrize("holder", ["lock", "call", "branch"])
def test_a_read_never_moves_past_a_lock(use, holder):
    def kinds(program):
        flow = Dataflow.of(traced(program, [tf.Variable(np.int64([1, 2, 3, 4]))] * 2))
        rewrite(flow)
        return {node.kind for node in flow.nodes()} & {"ResourceGather", "AssignAddVariableOp"}

    locked = [("lock", [("read", 1, 2)])]
    assert kinds([("read", 0, 0), use])
    assert not kinds([("lock", [("read", 0, 0)]), use])
    assert not kinds([("read", 0, 0), (holder, locked), use])


def test_a_lookup_within_a_lock_still_moves_only_its_rows():
    variables = [tf.Variable(np.int64([1, 2, 3, 4]))] * 2
    flow = Dataflow.of(traced([("lock", [("look up", 0, 0)])], variables))
    assert rewrite(flow) and "ResourceGather" in {node.kind for node in flow.nodes()}


def keras_job(client, rows):
    import keras

    with client.strategy.scope():
        layers = keras.layers.Embedding(rows, 32), keras.layers.Flatten(), keras.layers.Dropout(0.1)
        head = keras.layers.BatchNormalization(), keras.layers.Dense(1, "sigmoid")
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers, *head])
        optimizer = keras.optimizers.Adam() if rows < 1000 else keras.optimizers.SGD()
        optimizer.build(model.trainable_variables)
        mean = keras.metrics.Mean()
        others = [keras.metrics.AUC(), keras.metrics.Precision(), keras.metrics.Recall()]

    def train():
        ids, labels = tf.random.uniform([32, 2], 0, rows, tf.int32), tf.ones([32, 1])
        with tf.GradientTape() as tape:
            predicted = model(ids, training=True)
            losses = keras.losses.binary_crossentropy(labels, predicted)
        optimizer.apply(tape.gradient(losses, model.trainable_variables))
        mean.update_state(losses)
        for metric in others:
            metric.update_state(labels, 0.6 + predicted / 4)

    return tf.function(lambda: client.strategy.run(train)), optimizer, mean, others


def test_keras_3_loses_no_update(client):
    step, optimizer, mean, (auc, precision, recall) = keras_job(client, 100)
    values = [client.schedule(step) for _ in range(400)]
    client.join()
    assert {value.worker for value in values} == {0, 1}
    assert (optimizer.iterations.numpy(), mean.count.numpy()) == (400, 12800)
    assert np.all(auc.true_positives.numpy() + auc.false_negatives.numpy() == 12800)
    assert precision.true_positives.numpy() == recall.true_positives.numpy() == 12800


@pytest.mark.parametrize("rewriting", [True, False])
def test_a_keras_3_lookup_moves_only_its_rows(solo, rewriting):
    client = solo(rewrite=rewriting)
    step, *_ = keras_job(client, 100_000)
    client.schedule(step).fetch()
    least = min(loopback_bytes(lambda: client.schedule(step).fetch()) for _ in range(5))
    assert least < 50_000
