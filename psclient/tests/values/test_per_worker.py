"""Per-worker values: datasets, tables, variables and what `create_per_worker_resource` builds."""

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.support import Latch, counter, until, worker_index

pytestmark = pytest.mark.shared_client


@tf.function
def take(batches):
    return next(batches)


def on_each_worker(client, fn, *args):
    """Runs `fn` once on each of the two workers. Returns the results in the workers' order."""
    latch = Latch(client)

    @tf.function
    def gated(*args):
        with tf.control_dependencies([latch.wait()]):
            return fn(*args)

    values = [client.schedule(gated, args) for _ in range(2)]
    until(lambda: latch.arrivals.numpy() == 2)
    latch.open()
    client.join()
    return client.fetch(sorted(values, key=lambda value: value.worker))


@pytest.mark.parametrize(
    "kind", ["function", "tf.function", "dataset", "distributed", "from function"]
)
def test_each_kind_of_dataset(solo, kind):
    client = solo()
    strategy = client.strategy

    def numbers(context=None):
        return tf.data.Dataset.range(100).batch(2)

    source = {
        "function": lambda: numbers,
        "tf.function": lambda: tf.function(numbers),
        "dataset": numbers,
        "distributed": lambda: strategy.experimental_distribute_dataset(numbers()),
        "from function": lambda: lambda: strategy.distribute_datasets_from_function(numbers),
    }[kind]()
    dataset = client.create_per_worker_dataset(source)
    assert dataset.element_spec == tf.TensorSpec([None], tf.int64)
    step = tf.function(lambda batches: strategy.run(tf.reduce_sum, (next(batches),)))
    first, second = iter(dataset), iter(dataset)
    values = [client.schedule(step, (batches,)) for batches in (first, first, second, first)]
    assert client.fetch(values) == [1, 5, 1, 9]


def test_the_worker_index_in_a_dataset_function(client):
    batches = iter(
        client.create_per_worker_dataset(lambda: tf.data.Dataset.range(10).shard(2, worker_index()))
    )
    assert on_each_worker(client, take, batches) == [0, 1]


def test_whole_datasets_as_arguments(client):
    datasets = client.create_per_worker_dataset(lambda: tf.data.Dataset.range(5)).build()
    total = tf.function(lambda dataset: dataset.reduce(np.int64(0), tf.add))
    assert client.fetch([client.schedule(total, (datasets,)) for _ in range(20)]) == [10] * 20


def test_an_exhausted_iterator_fails_its_closure(solo):
    client = solo()
    batches = iter(client.create_per_worker_dataset(lambda: tf.data.Dataset.range(2)))
    assert [client.schedule(take, (batches,)).fetch() for _ in range(2)] == [0, 1]
    client.schedule(take, (batches,))
    with pytest.raises(tf.errors.OutOfRangeError):
        client.join()


def test_bad_dataset_functions_are_refused(client):
    def with_variable():
        return tf.data.Dataset.from_tensors(tf.Variable(1))

    for source, message in [
        (with_variable, "Creating variables in `dataset_fn` is not allowed"),
        (lambda: tf.constant(1), "must return a tf.data.Dataset"),
        ([1, 2], "not list"),
    ]:
        with pytest.raises(ValueError, match=message):
            client.create_per_worker_dataset(source)
    batches = iter(client.create_per_worker_dataset(lambda: tf.data.Dataset.range(3)))
    with pytest.raises(NotImplementedError, match="Pass it to schedule"):
        next(batches)


def test_lookup_tables_in_closures_and_datasets(client):
    with client.strategy.scope():
        table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), -1
        )
    words = iter(
        client.create_per_worker_dataset(
            lambda: tf.data.Dataset.from_tensors("b").repeat().map(table.lookup)
        )
    )
    step = tf.function(lambda words: 10 * table.lookup(tf.constant("a")) + next(words))
    assert on_each_worker(client, step, words) == [12, 12]
    assert client.fetch([client.schedule(step, (words,)) for _ in range(100)]) == [12] * 100


def test_a_table_in_a_loaded_saved_model(client, tmp_path):
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), -1)
    module.find = tf.function(module.table.lookup, input_signature=[tf.TensorSpec([], tf.string)])
    tf.saved_model.save(module, tmp_path)
    with client.strategy.scope():
        loaded = tf.saved_model.load(tmp_path)
    assert on_each_worker(client, lambda: loaded.find("a")) == [7, 7]


def test_per_worker_variables(client):
    with client.strategy.scope():
        local = tf.Variable(0, per_worker_variable=True)
    bump = tf.function(lambda: local.assign_add(1))
    for _ in range(200):
        client.schedule(bump)
    client.join()
    assert len(local.read_all()) == 2 and sum(local.read_all()) == 200


def test_per_worker_values_of_several_kinds(client):
    def build(size):
        return {
            "ones": tf.ones([size]),
            "calls": tf.Variable(0),
            "rows": iter(tf.data.Dataset.range(9)),
        }

    per_worker = client.create_per_worker_resource(build, (100_000,))
    assert isinstance(per_worker, psclient.PerWorkerValues)

    @tf.function
    def use(replica):
        return tf.reduce_sum(replica["ones"]), replica["calls"].assign_add(1), next(replica["rows"])

    assert on_each_worker(client, use, per_worker) == [(100_000, 1, 0)] * 2
    derived = client.create_per_worker_resource(lambda replica: replica["calls"] + 4, (per_worker,))
    assert on_each_worker(client, tf.identity, derived) == [5, 5]


def test_a_failed_build_is_an_input_error(client, tmp_path):
    path = tmp_path / "lines"
    lines = iter(
        client.create_per_worker_dataset(
            lambda: tf.data.Dataset.from_tensors(tf.io.read_file(str(path))).repeat()
        )
    )
    client.schedule(take, (lines,))
    with pytest.raises(psclient.InputError, match="No such file") as raised:
        client.join()
    assert isinstance(raised.value.__cause__, tf.errors.NotFoundError)
    count = counter(client)
    assert client.schedule(tf.function(lambda: count.assign_add(1))).fetch() == 1


def test_a_per_worker_value_that_no_trace_can_take_says_so(client):
    with pytest.raises(ValueError, match="per-worker object cannot be an argument"):
        client.schedule(take, (client.create_per_worker_resource(object),))


def test_a_replica_can_be_fetched_though_its_per_worker_value_is_dropped(client):
    assert client.create_per_worker_resource(lambda: tf.ones([]) + 1).replicas[1].fetch() == 2


def test_builds_that_fail_do_not_fail_the_users_own_ops(client, tmp_path):
    count = counter(client)
    read = tf.function(lambda: tf.io.read_file(str(tmp_path / "absent")))
    broken = [client.create_per_worker_resource(read) for _ in range(100)]
    for _ in range(200):
        count.assign_add(1)
    assert count.numpy() == 200
    with pytest.raises(psclient.InputError):
        broken[-1].replicas[0].fetch()
