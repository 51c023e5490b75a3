"""Fusion must not show in results."""

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.support import call_sizes, counter, queued_together, warm_up

COUNT = 24
LENGTH = tf.TensorSpec([], tf.int32)


def number(i):
    return (tf.constant(i),)


def no_output(client):
    count = counter(client)

    @tf.function
    def fn(i):
        count.assign_add(tf.cast(i, tf.int64))

    return fn, number, count.numpy


def nested(client):
    def fn(i):
        return {"a": (i, None, [tf.cast(i, tf.float16) / 2]), "b": i > 3, "python": 7, "same": i}

    return tf.function(fn), number


def strings(client):
    def fn(text):
        return text + b"\0\xff", tf.stack([text, b"", text])

    return tf.function(fn), lambda i: (tf.constant(b"\0%d" % i * i),)


def ragged(client):
    return tf.function(lambda i: tf.ragged.range([i % 3, 0, i])), number


def sparse(client):
    return tf.function(lambda i: tf.sparse.from_dense(tf.eye(i % 4))), number


def variable_length(client):
    spec = tf.TensorSpec([None], tf.float32)
    fn = tf.function(lambda x: (x[1:], tf.fill([tf.size(x) % 2, 2], "x")), input_signature=[spec])
    return fn, lambda i: (np.arange(i, dtype=np.float32),)


def composite_argument(client):
    spec = tf.RaggedTensorSpec([None, None], tf.int32)
    fn = tf.function(lambda rows: tf.reduce_sum(rows, axis=1), input_signature=[spec])
    return fn, lambda i: (tf.ragged.constant([[1] * i, [i]]),)


def python_arguments(client):
    fn = tf.function(lambda x, power, name: (x**power, name))
    return fn, lambda i: (np.float64(i), 2 + i // 12, "power")


def iterator(client):
    def rows():
        return tf.data.Dataset.range(10**9).map(lambda x: {"x": 3 * x}).batch(2).prefetch(1)

    batches = iter(client.create_per_worker_dataset(rows))
    return tf.function(lambda batches: next(batches)), lambda i: (batches,)


def seeded_random(client):
    return tf.function(lambda: tf.random.uniform([2], seed=7)), lambda i: ()


def generator(client):
    with client.strategy.scope():
        source = tf.random.Generator.from_seed(3)
    return tf.function(lambda: source.normal([2])), lambda i: ()


def concrete(client):
    return tf.function(lambda i: tf.range(i)).get_concrete_function(LENGTH), lambda i: (i,)


def control_flow_and_nesting(client):
    count, other = counter(client), counter(client)
    inner = tf.function(lambda n: count.assign_add(n))

    @tf.function
    def fn(i):
        before = count.read_value()
        for j in tf.range(i % 3):
            if j == 1:
                other.assign_sub(inner(tf.constant(5, tf.int64)))
        inner(tf.constant(1, tf.int64))
        return before, count.read_value(), other.read_value()

    return fn, number


def gradients(client):
    with client.strategy.scope():
        weights = [tf.Variable(tf.ones([3, 3]) * k / 9) for k in range(1, 5)]
    layer = tf.function(lambda x, k: tf.tanh(x @ weights[k]))

    @tf.function
    def fn(i):
        with tf.GradientTape() as tape:
            x = tf.fill([2, 3], tf.cast(i, tf.float32) / 10)
            for k in range(4):
                x = layer(x, k)
            loss = tf.reduce_sum(x)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.1 * gradient)
        return loss

    return fn, number, lambda: [weight.numpy() for weight in weights]


def compiled(client):
    return tf.function(lambda i: i * i + 1, jit_compile=True), number


def python_op(client):
    return tf.function(lambda i: tf.py_function(lambda j: j + 1, [i], tf.int32)), number


def plain(result):
    if isinstance(result, tf.SparseTensor):
        return plain([result.indices.numpy(), result.values.numpy(), result.dense_shape.numpy()])
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype, result.shape, plain(result.tolist())
    if isinstance(result, dict):
        return {key: plain(part) for key, part in result.items()}
    return [*map(plain, result)] if isinstance(result, list | tuple) else result


def run(client, case):
    fn, arguments, *final = case(client)
    values = []
    with call_sizes(client) as sizes:
        for start in range(0, COUNT, 8):
            with queued_together(client):
                values += [client.schedule(fn, arguments(i)) for i in range(start, start + 8)]
                for value in values[start:]:
                    if value._closure.stats.seconds:
                        value._closure.stats.seconds = 1e-4  # whatever the load on this machine
            client.join()
    return plain([client.fetch(values), [read() for read in final]]), max(sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        no_output,
        nested,
        strings,
        ragged,
        sparse,
        variable_length,
        composite_argument,
        python_arguments,
        iterator,
        seeded_random,
        generator,
        concrete,
        control_flow_and_nesting,
        gradients,
        compiled,
        python_op,
    ],
)
def test_fused_and_unfused_runs_agree(solo, case):
    with solo(fuse=False) as client:
        unfused, largest = run(client, case)
        assert largest == 1
    with solo() as client:
        fused, largest = run(client, case)
        assert largest > 1
        assert fused == unfused
        if case not in (iterator, seeded_random, generator):
            fn, arguments, *final = case(client)
            direct = [fn(*arguments(i)) for i in range(COUNT)]
            direct = tf.nest.map_structure(_as_fetched, direct)
            expected = plain([direct, [read() for read in final]])
            for ours, theirs in zip(*map(tf.nest.flatten, (fused, expected)), strict=True):
                assert ours == (
                    pytest.approx(theirs, rel=1e-4) if type(theirs) is float else theirs
                )


def _as_fetched(leaf):
    return leaf.numpy() if hasattr(leaf, "numpy") else leaf


def test_random_ops_never_repeat_across_closures_calls_or_workers(client):
    draw = tf.function(lambda: tf.random.uniform([], dtype=tf.float64))
    values = [client.schedule(draw) for _ in range(3000)]
    assert len(set(client.fetch(values))) == 3000


def test_what_cannot_be_fused_runs_alone(solo):
    client = solo()
    wrap = tf.function(lambda i: (tf.experimental.Optional.from_value(i), tf.data.Dataset.range(3)))
    warm_up(client, wrap, number(0))
    with call_sizes(client) as sizes:
        with queued_together(client):
            values = [client.schedule(wrap, number(i)) for i in range(5)]
        client.join()
    assert sizes == [1] * 5
    assert [int(value.get()[0].get_value()) for value in values] == list(range(5))
    assert list(values[0].get()[1].as_numpy_iterator()) == [0, 1, 2]


def test_large_arguments_run_alone(solo):
    client = solo()
    total, x = tf.function(tf.reduce_sum), np.ones(200_000, np.float32)
    warm_up(client, total, (x,))
    with call_sizes(client) as sizes:
        with queued_together(client):
            values = [client.schedule(total, (x,)) for _ in range(4)]
        assert client.fetch(values) == [200_000] * 4
    assert set(sizes) == {1}


def test_a_call_that_overruns_its_estimate_hands_closures_back(solo):
    client = solo()

    @tf.function
    def busy(seconds):
        end = tf.timestamp() + seconds
        while tf.timestamp() < end:
            pass

    warm_up(client, busy, (np.float64(0),))
    with call_sizes(client) as sizes:
        with queued_together(client):
            values = [client.schedule(busy, (np.float64(0.25),)) for _ in range(2)]
        client.join()
    assert sizes == [2, 1] and [value.attempts for value in values] == [1, 1]


def test_failure_in_the_middle_keeps_every_finished_result(client):
    writes = counter(client)

    @tf.function
    def step(i):
        with tf.control_dependencies([tf.debugging.assert_none_equal(i, 1500, message="bad step")]):
            writes.assign_add(1)
        return 7 * i

    warm = warm_up(client, step, number(0))
    with call_sizes(client) as sizes:
        with queued_together(client):
            values = [client.schedule(step, number(i)) for i in range(2000)]
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad step"):
            client.join()
    assert max(sizes) > 1
    finished = [i for i, value in enumerate(values) if not value.exception()]
    assert all(values[i].fetch() == 7 * i for i in finished) and len(finished) > 1000
    assert isinstance(values[1500].exception(), tf.errors.InvalidArgumentError)
    others = set(range(2000)) - {*finished, 1500}
    assert all(isinstance(values[i].exception(), psclient.FunctionRetryableError) for i in others)
    assert (
        0 <= writes.numpy() - warm - len(finished) <= 1
    )  # the other worker's call was interrupted
