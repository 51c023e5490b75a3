"""`run_epoch` without faults."""

import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf

import psclient
from psclient import ShardedDataset
from psclient.data.sharded import dataset_internals
from psclient.tests.records import Census, spans
from psclient.tests.support import LIMIT, Latch, counter, in_background, until

pytestmark = pytest.mark.shared_client
DATA = Path(__file__).parents[1] / "checkpoints" / "samples"


@pytest.mark.parametrize("seed", range(4))
def test_each_record_is_seen_exactly_once(connect, cluster, seed):
    chance = random.Random(seed)
    sizes = [chance.choice([0, 1, 7, 40, 150]) for _ in range([1, 2, 9, 25][seed])] + [5]
    cluster.scale(1 + seed % 3)
    try:
        with connect(cluster) as client:
            census, data = Census(client, sum(sizes)), spans(sizes, shuffle=True, seed=seed)
            for epoch in (1, 2):
                census.check(client.run_epoch(census.step, data), sizes)
                assert np.all(census.seen.numpy() == epoch) and data.epoch == epoch
    finally:
        cluster.scale(2)


def test_shards_are_shuffled_anew_each_epoch(solo):
    client = solo()
    with client.strategy.scope():
        order = tf.Variable(tf.zeros([0], tf.int64), shape=[None])

    def step(batch):
        order.assign(tf.concat([order, batch], 0))

    for _ in range(2):
        data = spans([1] * 8, shuffle=True, seed=3)
        assert [client.run_epoch(step, data).total for _ in range(2)] == [None, None]
    first, second, *again = order.numpy().reshape(4, 8).tolist()
    assert first != second and again == [first, second]


def test_read_functions_that_need_the_python_value(client):
    tables = {"a": [1, 2, 3], "b": [10]}
    by_name = ShardedDataset(tables.keys(), lambda k: tf.data.Dataset.from_tensor_slices(tables[k]))
    by_text = ShardedDataset([1, 22], lambda n: tf.data.Dataset.from_tensors(len(f"{n}")))
    assert [client.run_epoch(tf.identity, data).total for data in (by_name, by_text)] == [16, 3]


def test_shards_are_never_misread_as_tensors(client):
    def labelled(name):
        return tf.data.Dataset.from_tensors(tf.strings.length(name) + 100 * ("yes" in str(name)))

    def mixed(shard):
        return tf.data.Dataset.from_tensors(tf.cast(shard[0], tf.int64))

    assert client.run_epoch(tf.identity, ShardedDataset(["yes", "no"], labelled)).total == 105
    assert (
        client.run_epoch(tf.identity, ShardedDataset([[2**24 + 1, 0.5]], mixed)).total == 2**24 + 1
    )


def test_step_and_read_fn_are_traced_once(client):
    traces = []

    @dataclasses.dataclass
    class Unhashable:
        def step(self, batch):
            traces.append("step")

        def read(self, shard):
            traces.append("read")
            return tf.data.Dataset.range(shard)

    job = Unhashable()
    data = ShardedDataset(range(5), job.read)
    assert [client.run_epoch(job.step, data).batches for _ in range(2)] == [10, 10]
    assert traces == ["read", "step"]


def test_ragged_elements_tables_and_a_step_of_two_parameters(client):
    with client.strategy.scope():
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [5]), 0)

    def read(shard):
        rows = tf.data.Dataset.range(shard["rows"]).map(tf.range).ragged_batch(2)
        return rows.map(lambda ragged: (ragged, table.lookup(shard["word"])))

    step = tf.function(lambda ragged, weight: [tf.size(ragged), weight, weight > 0])
    result = client.run_epoch(
        step, ShardedDataset([{"rows": n, "word": "a"} for n in (4, 0)], read)
    )
    assert result == psclient.EpochResult(2, [6, 10, 2])
    assert client.run_epoch(step, ShardedDataset([{"rows": 0, "word": "a"}], read)).total == [0] * 3


def test_progress(client, capsys):
    reports, data = [], spans([8, 8, 8])
    client.run_epoch(tf.size, data, progress=reports.append)
    assert reports[-1] == psclient.EpochProgress(
        0, shards=3, finished_shards=3, batches=6, total=24
    )
    client.run_epoch(tf.size, data, progress=True)
    assert "Epoch 2" in (shown := capsys.readouterr().out) and "3/3 shards, 6 batches" in shown


def test_a_failed_epoch_keeps_its_position(client):
    sizes, broken = [120, 120, 120], counter(client)
    census, data = Census(client, 360), spans(sizes)

    def step(batch):
        fine = tf.debugging.assert_equal((broken == 0) & (batch[0] == 180), False, "bad step")
        with tf.control_dependencies([fine]):
            return census.step(batch)

    with pytest.raises(
        tf.errors.InvalidArgumentError, match="(?s)At batch 15 of shard 1 .*bad step"
    ):
        client.run_epoch(step, data)
    assert client.done() and data.epoch == 0
    broken.assign(1)
    census.check(client.run_epoch(step, data), sizes)
    assert census.seen.numpy().sum() <= 360 + 4  # the other worker's step may have been cut short


def test_stopping_an_epoch_spares_other_closures(client):
    latch = Latch(client)
    (other,) = latch.occupy()

    def stop(progress):
        if progress.batches:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.run_epoch(tf.size, spans([10**12]), progress=stop)
    assert client.status().inflight == 1 and not other.done()


def test_checkpoints_count_batches_and_hold_the_position(client, tmp_path):
    census, data = Census(client, 600), spans([300, 300])
    client.checkpoint(tmp_path, every=30, keep=None, seen=census.seen, data=data)
    client.run_epoch(census.step, data)
    paths = tf.train.get_checkpoint_state(tmp_path).all_model_checkpoint_paths
    assert len(paths) >= 3
    for path in paths:
        position = json.loads(tf.train.load_variable(path, "data/.ATTRIBUTES/py_state"))
        seen = tf.train.load_variable(path, "seen/.ATTRIBUTES/VARIABLE_VALUE")
        assert 4 * position["batches"] + 600 * position["epoch"] == seen.sum()


def test_a_checkpoint_of_format_1_resumes(client):
    sizes = [40, 40, 40, 40]
    census, data = Census(client, 160), spans(sizes, shuffle=True)
    tf.train.Checkpoint(seen=census.seen, data=data).read(
        DATA / "format-1" / "ckpt"
    ).assert_consumed()
    assert data.epoch == 1 and set(census.seen.numpy()) == {1, 2}
    census.check(client.run_epoch(census.step, data), sizes)
    assert np.all(census.seen.numpy() == 2)


def test_positions_that_do_not_fit_are_refused():
    data = spans([1, 1])
    dataset_internals(data).epoch_state.positions.acknowledge(0, 1, finished=True)
    state = json.loads(data.serialize())
    with pytest.raises(ValueError, match="position in 2 shards, but the ShardedDataset has 3"):
        spans([1, 1, 1]).deserialize(json.dumps(state))
    with pytest.raises(ValueError, match="needs a newer psclient"):
        spans([1, 1]).deserialize(json.dumps({**state, "version": 3}))


def test_bad_input_leaves_the_client_usable(client):
    def with_variable(shard):
        return tf.data.Dataset.from_tensors(tf.Variable(1))

    for call, message in [
        (lambda: ShardedDataset("*.csv", tf.data.TextLineDataset), "from_files"),
        (lambda: ShardedDataset([], tf.data.Dataset.range), "empty"),
        (lambda: ShardedDataset([1], None), "read_fn must be"),
        (lambda: client.run_epoch(tf.size, tf.data.Dataset.range(3)), "takes a psclient.Sharded"),
        (lambda: client.run_epoch(tf.size, ShardedDataset([1], tf.identity)), "must return a"),
        (
            lambda: client.run_epoch(tf.size, ShardedDataset([1], with_variable)),
            "Creating variables",
        ),
        (lambda: client.run_epoch(lambda batch: "text", spans([1])), "cannot sum"),
        (lambda: client.run_epoch(tf.identity, spans([5])), "Reduce it in the step"),
        (lambda: client.run_epoch(tf.size, spans([1]), progress="yes"), "progress must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert client.run_epoch(tf.size, spans([5])).total == 5


def test_python_ops_in_a_dataset_warn_once(client):
    def read(n):
        return tf.data.Dataset.range(n).map(
            lambda x: tf.py_function(lambda y: 2 * y, [x], tf.int64)
        )

    data = ShardedDataset([2, 3], read)
    with pytest.warns(UserWarning, match="exists in the client only") as caught:
        assert [client.run_epoch(tf.reduce_sum, data).total for _ in range(2)] == [8, 8]
    assert len(caught) == 1

    def generated():
        return tf.data.Dataset.from_generator(lambda: [1], output_signature=tf.TensorSpec([]))

    with pytest.warns(UserWarning, match="from_generator"):
        client.create_per_worker_dataset(generated)


# Release. A pipeline with a pool of its own shows on its worker as so many more threads.

POOL = 200


def threaded(count):
    options = tf.data.Options()
    options.threading.private_threadpool_size = POOL
    numbers = tf.data.Dataset.range(count).map(lambda x: x + 1, num_parallel_calls=2)
    return numbers.prefetch(4).with_options(options)


@pytest.fixture
def pools(cluster):
    """Gives how many such pipelines are alive on worker 0."""
    worker = psutil.Process(cluster.pid("worker", 0))
    before = worker.num_threads()
    return lambda: round((worker.num_threads() - before) / POOL)


@pytest.mark.parametrize("ending", ["end", "failure", "cancel_all", "close", "abort"])
def test_an_epochs_pipelines_are_released(solo, pools, ending):
    client = solo()
    flag = counter(client)

    def step(x):
        tf.debugging.assert_less(flag, tf.constant(2, tf.int64))

    def until_told(count):
        return threaded(count).take_while(lambda _: flag != 1)

    epoch = in_background(client.run_epoch, step, ShardedDataset([10**12], until_told))
    until(lambda: pools() == 1)
    {
        "end": lambda: flag.assign(1),
        "failure": lambda: flag.assign(2),
        "cancel_all": client.cancel_all,
        "close": client.close,
        "abort": lambda: client.__exit__(KeyError, KeyError(), None),
    }[ending]()
    assert (epoch.exception(LIMIT) is None) == (ending == "end")
    assert until(lambda: pools() == 0)


@pytest.mark.parametrize("ending", ["dropped", "shutdown", "abort"])
def test_a_per_worker_datasets_pipelines_are_released(solo, pools, ending):
    client = solo()
    batches = iter(client.create_per_worker_dataset(lambda: threaded(10**12)))
    assert client.schedule(tf.function(lambda batches: next(batches)), (batches,)).fetch() == 1
    assert pools() == 1
    if ending == "dropped":
        del batches
    else:
        client.__exit__(*((KeyError, KeyError(), None) if ending == "abort" else [None] * 3))
    assert until(lambda: pools() == 0)


def test_restoring_in_the_middle_of_an_epoch_stops_it(client, tmp_path):
    data = spans([10**12])
    checkpointer = client.checkpoint(tmp_path, data=data)
    checkpointer.save()
    with pytest.raises(RuntimeError, match="restored in the middle"):
        client.run_epoch(tf.size, data, progress=lambda _: checkpointer.restore())
