"""`ShardedDataset.from_generator`: what it reads, how it fails, and what it leaves behind."""

import collections
import os
import pathlib
import sqlite3
import sys
import threading
import time
import types

import numpy as np
import psutil
import pytest
import tensorflow as tf

import psclient
from psclient.data.readers.generators import Signature
from psclient.data.sharded import dataset_internals
from psclient.tests.support import LIMIT, in_background, states, until

pytestmark = pytest.mark.shared_client
from_generator = psclient.ShardedDataset.from_generator
NUMBERS = tf.TensorSpec([None], tf.int64)


def add_up(batch):
    return tf.reduce_sum(batch)


def marking(folder, batches):
    """A generator function of `batches(shard)`, which leaves a file as it begins and as it ends."""

    def read(shard):
        (folder / f"{shard}.begun").touch()
        try:
            yield from batches(shard)
        finally:
            (folder / f"{shard}.closed").touch()

    return read


def marked(folder, how):
    return {path.stem for path in folder.glob(f"*.{how}")}


@pytest.mark.filterwarnings("error:This dataset holds")
def test_it_runs_on_the_workers_with_each_shard_as_it_was_given(client, cluster):
    shards = [None, "a", b"\0", 0.1, [1, 2.5], {"x": {3}}, pathlib.Path("p"), range(3), 1 << 70]
    shards.append(types.SimpleNamespace(day=7))
    workers = [cluster.pid("worker", index) for index in range(2)]

    def read(shard):
        database = sqlite3.connect(":memory:")  # which only the thread that made it may use
        for _ in range(3):
            database.execute("select 1")
            yield os.getpid() in workers, np.eye(10)[list(map(repr, shards)).index(repr(shard))]

    specs = tf.TensorSpec([], tf.int32), tf.TensorSpec([10], tf.int32)
    data = from_generator(shards, read, specs, shuffle=True, seed=1)
    in_a_worker, seen = client.run_epoch(lambda batch: batch, data).total
    assert in_a_worker == 30 and seen.tolist() == [3] * 10
    reader = dataset_internals(data).reader
    assert reader.opener(0).function is reader.opener(9).function


def test_every_kind_of_value_arrives(client):
    Pair = collections.namedtuple("Pair", "left right")
    specs = {
        "words": tf.TensorSpec([None], tf.string),
        "pair": Pair(tf.TensorSpec([2], tf.float32), [tf.TensorSpec(None, tf.bool)]),
        "lists": tf.RaggedTensorSpec([2, None], tf.string),
        "points": tf.RaggedTensorSpec([None, None, 2], tf.int32, 1, tf.int32),
        "grid": tf.RaggedTensorSpec([None, 2, None], tf.int64),
        "sparse": tf.SparseTensorSpec([None, 4], tf.float32),
    }

    def read(_):
        reused = np.zeros(2)
        for lists in ([["a"], []], tf.ragged.constant([["a"], []])):
            reused += 1
            yield {
                "words": ["é", b"\0\xff\0", ""],
                "pair": (reused, [tf.constant([[True]])]),
                "lists": lists,
                "points": [np.zeros((0, 2)), []],
                "grid": [[[1], [2, 3]]],
                "sparse": tf.SparseTensor([[0, 3]], [2.5], [1, 4]),
            }

    data = from_generator([0], read, specs)
    reader = dataset_internals(data).reader
    found = reader.opener(0).element_spec
    assert found == {**specs, "pair": Pair(specs["pair"].left, tuple(specs["pair"].right))}
    for number, batch in enumerate(list(reader.read_in_client(0)), 1):
        assert batch["words"].numpy().tolist() == ["é".encode(), b"\0\xff\0", b""]
        assert batch["pair"].left.numpy().tolist() == [number] * 2
        assert batch["lists"].to_list() == [[b"a"], []] and batch["points"].to_list() == [[], []]
        assert batch["grid"].to_list() == [[[1], [2, 3]]]

    def step(batch):
        sizes = tf.strings.length(batch["words"]), batch["lists"].row_lengths()
        return *map(add_up, sizes), add_up(batch["pair"].left), tf.sparse.to_dense(batch["sparse"])

    *sums, dense = client.run_epoch(step, data).total
    assert sums == [10, 2, 6] and dense.tolist() == [[0, 0, 0, 5]]


@pytest.mark.parametrize(
    "specs, batch, message",
    [
        (NUMBERS, [[1]], r"batch has the shape \(1, 1\), but output_signature asks for \(None,\)"),
        (NUMBERS, [1.5], "the value 1.5, .* int64"),
        (NUMBERS, [np.nan], "the value nan"),
        (NUMBERS, ["1"], r"\['1'\], .* int64 numbers"),
        (NUMBERS, [1, None], "None.* int64 numbers"),
        (NUMBERS, [[1], [2, 3]], "differ in shape"),
        (tf.TensorSpec([], tf.int32), 1 << 40, "the value 1099511627776, .* int32"),
        (tf.TensorSpec([None], tf.string), ["a", None], "the value None, .* strings"),
        ((NUMBERS, NUMBERS), ([1],), "a tuple of 1, .* a tuple of 2"),
        ((NUMBERS, NUMBERS), np.ones((2, 3)), "ndarray, .* a tuple of 2"),
        (({"a": NUMBERS},), ({"b": [1]},), r"batch\[0] has the keys \['b'], .* the keys \['a']"),
        (tf.RaggedTensorSpec([None, None], tf.string), ["ab"], "rows of the shape"),
        (tf.RaggedTensorSpec([None, 2, None], tf.int32), [[[1], [2]], [[3]]], r"\(2, 1, 1\)"),
        (tf.SparseTensorSpec([None], tf.int64), [1], "asks for a tf.SparseTensor"),
    ],
)
def test_a_batch_that_does_not_fit_is_described(specs, batch, message):
    with pytest.raises(ValueError, match=message):
        Signature(specs).to_arrays(batch)


def test_hashes_of_64_bits_are_not_rounded():
    hashes = [1, 2**63 + 1, 2**64 - 1]
    assert Signature(tf.TensorSpec([3], tf.uint64)).to_arrays(hashes)[0].tolist() == hashes


def test_wrong_arguments_are_refused_at_once():
    lock = threading.Lock()
    for arguments, message in [
        (("*.txt", iter, NUMBERS), "shards must be a list"),
        (([], iter, NUMBERS), "shards is empty"),
        (([lock], iter, NUMBERS), "A shard cannot be pickled"),
        (([1], iter([]), NUMBERS), "do not call it"),
        (([1], lambda _: lock, NUMBERS), "generator_fn, .* cannot be pickled"),
        (([1], iter, {"a": tf.int64}), "output_signature must be .* but has tf.int64"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_generator(*arguments)


@pytest.mark.parametrize(
    "make_error, start",
    [
        (lambda: KeyError("age"), "KeyError: 'age'"),
        (lambda: ValueError("é" * 50_000), "ValueError: ééé"),
        (lambda: StopIteration(), "StopIteration"),
        (lambda: SystemExit(3), "SystemExit: 3"),
        (lambda: tf.errors.OutOfRangeError(None, None, "no more"), "OutOfRangeError: no more"),
    ],
)
def test_an_exception_arrives_whole_and_the_epoch_resumes(solo, tmp_path, make_error, start):
    def parse(number):
        if number == 2 and not (tmp_path / "mended").exists():
            raise make_error()
        return [number]

    def read(_):
        for number in range(5):
            yield parse(number)

    client, data = solo(), from_generator(["may.log"], read, NUMBERS)
    with pytest.raises(tf.errors.OpError) as raised:
        client.run_epoch(add_up, data)
    message = raised.value.message
    assert message.startswith("At batch 2 of shard 0 (may.log): ") and start in message
    assert f'File "{__file__}", line' in message
    assert "in parse\n    raise make_error()" in message and "script_ops" not in message
    (tmp_path / "mended").touch()
    assert client.run_epoch(add_up, data) == psclient.EpochResult(5, 10)


def test_a_module_that_the_workers_lack_and_a_function_that_does_not_yield(client, monkeypatch):
    module = types.ModuleType("only_here")
    exec("def read(shard): yield [1]", vars(module))
    monkeypatch.setitem(sys.modules, "only_here", module)
    with pytest.raises(tf.errors.OpError, match="No module named 'only_here'. The workers need"):
        client.run_epoch(add_up, from_generator([1], module.read, NUMBERS))
    with pytest.raises(tf.errors.OpError, match="must yield batches, but returned NoneType"):
        client.run_epoch(add_up, from_generator([1], lambda _: None, NUMBERS))


def test_a_blocked_generator_delays_no_cancellation_and_is_closed_later(client, cluster, tmp_path):
    def batches(shard):
        yield [1]
        while shard == "blocked" and not (tmp_path / "go").exists():
            time.sleep(0.01)
        while not (tmp_path / "blocked.begun").exists():
            time.sleep(0.01)
        yield [1 // (shard == "blocked")]

    pids = [cluster.pid("worker", index) for index in range(2)]
    data = from_generator(["blocked", "bad"], marking(tmp_path, batches), NUMBERS)
    with pytest.raises(tf.errors.OpError, match=r"shard 1 \(bad\): ZeroDivisionError"):
        client.run_epoch(add_up, data)
    assert marked(tmp_path, "closed") == {"bad"}
    assert states(client) == {0: "live", 1: "live"}
    assert pids == [cluster.pid("worker", index) for index in range(2)]
    (tmp_path / "go").touch()
    until(lambda: marked(tmp_path, "closed") == {"bad", "blocked"})


def test_closing_the_client_closes_the_generators(client, tmp_path):
    data = from_generator(["endless"], marking(tmp_path, lambda _: iter(list, 0)), NUMBERS)
    epoch = in_background(client.run_epoch, add_up, data)
    until(lambda: marked(tmp_path, "begun"))
    client.close()
    assert epoch.exception(LIMIT)
    until(lambda: marked(tmp_path, "closed"))


def test_nothing_grows_on_a_worker(solo, cluster):
    def read(count):
        readers = [each for each in threading.enumerate() if each.name == "psclient-reader"]
        known = sys.modules["psclient.cluster.python_readers"]._readers
        for number in range(count):
            yield number, max(len(readers), len(known)), np.ones(1 << 20, np.int8)

    def step(number, readers, _):
        tf.debugging.assert_less(number, 3)
        return readers

    specs = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.int32), tf.TensorSpec(None, tf.int8)
    client, worker, sizes = solo(), psutil.Process(cluster.pid("worker", 0)), []
    good, bad = from_generator([1], read, specs), from_generator([1000], read, specs)
    for _ in range(25):
        with pytest.raises(tf.errors.InvalidArgumentError):
            client.run_epoch(step, bad)
        assert client.run_epoch(step, good).total == 1
        sizes.append(worker.memory_info().rss)
    assert sizes[-1] - sizes[9] < 30 << 20


def test_a_plain_server_says_what_is_needed(connect, servers):
    client = connect(servers.cluster(workers=1))
    with pytest.raises(tf.errors.FailedPreconditionError, match="worker with psclient.serve"):
        client.run_epoch(add_up, from_generator([1], lambda _: [[1]], NUMBERS))
    assert states(client) == {0: "live"}
