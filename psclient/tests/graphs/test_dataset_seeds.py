"""An opener of a dataset gives the numbers of a `Draw`, on any worker and in the client."""

import itertools

import numpy as np
import psutil
import pytest
import tensorflow as tf

from psclient.client import internals_of
from psclient.cluster.spec import Task
from psclient.graphs.dataset_seeds import Draw, reseeded
from psclient.rpc import tensors
from psclient.tfcompat.data.datasets import iterator_handle, iterator_of
from psclient.tfcompat.tracing import dataset_ops
from psclient.tfcompat.tracing.function_definitions import nodes_of

Dataset = tf.data.Dataset
SIZE = 40
pytestmark = [
    pytest.mark.shared_client,
    pytest.mark.filterwarnings("ignore:Seed 1 from outer graph"),
]


@pytest.fixture
def seeded():
    tf.random.set_seed(1)


class Opener:
    """Opens a dataset of `SIZE` int64 numbers or fewer at a position, as an epoch does."""

    def __init__(self, make):
        @tf.autograph.experimental.do_not_convert
        def open_at(position):
            dataset = make()
            with tf.name_scope("psclient_resume"):
                return iterator_handle(iter(dataset.skip(position).batch(SIZE)))

        self.function = tf.function(open_at).get_concrete_function(tf.TensorSpec([], tf.int64))
        self.reseeded = reseeded(self.function)

    def in_client(self, draw, position=0):
        handle = self.reseeded.call([tf.constant(position, tf.int64)], draw)
        return next(iterator_of(handle, tf.TensorSpec([None], tf.int64))).numpy().tolist()

    def on(self, client, worker, draw, position=0):
        membership = internals_of(client).membership
        channel = membership.channels[Task("worker", worker)]
        captured = map(membership.operands.of, self.function.captured_inputs)
        handle = self.reseeded.run_and_keep(
            channel, [tensors.encode_int(position), *captured], draw
        )
        layout = {"output_types": [tf.int64], "output_shapes": [tf.TensorShape([None])]}
        (batch,) = channel.run("IteratorGetNext", [handle], 60, **layout)
        assert channel.release(handle)
        return tensors.decode_array(batch).tolist()


def number(*_):
    return tf.random.uniform([], 0, 1 << 40, tf.int64)


def in_a_loop(_):
    start = tf.constant(0), tf.constant(0, tf.int64)
    return tf.while_loop(lambda i, _: i < 3, lambda i, n: (i + 1, n // 2 + number()), start)[1]


def negative(_):
    return tf.random.log_uniform_candidate_sampler([[0]], 1, 1, True, 1 << 30)[0][0]


def numbers():
    return Dataset.range(SIZE)


def shuffled(seed=None):
    return numbers().shuffle(SIZE, seed)


SOURCES = {
    "map": lambda: numbers().map(number),
    "parallel map": lambda: numbers().map(number, num_parallel_calls=8),
    "sampler": lambda: numbers().map(negative),
    "branch": lambda: numbers().map(lambda n: tf.cond(n >= 0, number, lambda: n)),
    "call": lambda: numbers().map(lambda _: tf.function(number)()),
    "loop": lambda: numbers().map(in_a_loop),
    "filter": lambda: numbers().filter(lambda _: number() % 2 == 0),
    "shuffle": shuffled,
    "tensor": lambda: Dataset.from_tensor_slices(tf.random.shuffle(tf.range(SIZE, dtype="int64"))),
    "random": lambda: Dataset.zip(numbers(), Dataset.random()).map(lambda _, n: n),
    "sample": lambda: Dataset.sample_from_datasets([Dataset.range(20), Dataset.range(20, 40)]),
    "interleave": lambda: Dataset.range(4).interleave(
        lambda _: Dataset.range(10).shuffle(10), 4, num_parallel_calls=4
    ),
    "nested map": lambda: Dataset.range(4).flat_map(lambda _: Dataset.range(10).map(number)),
}


def all_differ(lists):
    return all(a != b for a, b in itertools.combinations(lists, 2))


@pytest.mark.parametrize("has_seed", [False, True])
def test_a_draw_fixes_the_elements_everywhere(client, request, has_seed):
    if has_seed:
        request.getfixturevalue("seeded")
    for name, make in SOURCES.items():
        opener, draw = Opener(make), Draw(5, 0, 0)
        first = opener.on(client, 0, draw)
        assert first == opener.on(client, 0, draw) == Opener(make).in_client(draw), name
        assert opener.on(client, 1, draw, position=3) == first[3:], name
        others = [opener.on(client, 0, other) for other in (Draw(5, 1, 0), Draw(5, 0, 1))]
        assert all_differ([first, *others]), name
        assert (opener.on(client, 0, Draw(6, 0, 0)) == first) == has_seed, name


def test_what_has_nothing_random_has_no_copy():
    def resumed():
        with tf.name_scope("psclient_resume"):
            return shuffled(3).map(number)

    assert Opener(lambda: numbers().map(lambda n: n + 1)).reseeded is None
    assert Opener(resumed).reseeded is None


def test_equal_seeds_stay_equal_and_unseeded_ops_differ():
    def zeros(make):
        return Opener(make).in_client(Draw(1, 2, 3)).count(0)

    def difference(make):
        return lambda: Dataset.zip(make(), make()).map(tf.subtract)

    called = tf.function(number)
    assert zeros(difference(lambda: shuffled(7))) == SIZE
    assert zeros(difference(shuffled)) < 10
    assert zeros(difference(SOURCES["map"])) == 0
    assert zeros(lambda: numbers().map(lambda _: called() - called())) == 0
    twice = Opener(lambda: Dataset.range(2).flat_map(lambda _: Dataset.range(20).shuffle(20)))
    both = twice.in_client(Draw(1, 2, 3))
    assert both[:20] != both[20:]


def test_a_seeded_order_that_is_cut_stays(seeded):
    def tensor():
        return tf.random.shuffle(tf.range(SIZE, dtype=tf.int64))

    head = tf.function(lambda dataset: dataset.take(30))
    for make in (
        lambda: shuffled().take(30),
        lambda: shuffled().map(lambda n: n + 1).skip(30),
        lambda: shuffled().shard(2, 1),
        lambda: head(shuffled()),
        lambda: tf.function(shuffled)().take(30),
        lambda: Dataset.range(1).flat_map(lambda _: shuffled()).take(30),
        lambda: numbers().batch(SIZE).map(tf.random.shuffle).unbatch().take(30),
        lambda: Dataset.from_tensor_slices(tensor()).shard(2, 0),
        lambda: Dataset.from_tensor_slices(tensor()[:30]),
    ):
        plain = next(iter(tf.function(make)().batch(SIZE))).numpy().tolist()
        opener = Opener(lambda make=make: make().shuffle(SIZE))
        one, other = (opener.in_client(Draw(1, epoch, epoch)) for epoch in (0, 1))
        assert one != other and sorted(one) == sorted(other) == sorted(plain)
    sliced = Opener(lambda: Dataset.from_tensor_slices(tensor()[:30]))
    assert sliced.in_client(Draw(1, 0, 0)) == sliced.in_client(Draw(1, 1, 1)) == plain


def test_random_values_and_unseeded_orders_still_vary_before_a_cut():
    for make in (
        lambda: numbers().map(lambda _: tf.random.uniform([], 0, 999, tf.int64, 1)).take(30),
        lambda: shuffled().take(30),
    ):
        opener = Opener(make)
        one, again, other = (opener.in_client(Draw(1, 0, shard)) for shard in (0, 0, 1))
        assert one == again != other


def test_the_order_of_files_and_a_captured_variable(client, tmp_path):
    for index in range(12):
        (tmp_path / str(index)).write_text(str(index))
    with client.strategy.scope():
        base = tf.Variable(100, dtype=tf.int64)

    def read(path):
        return base + tf.strings.to_number(tf.io.read_file(path), tf.int64)

    opener = Opener(lambda: Dataset.list_files(str(tmp_path / "*")).map(read))
    one, other = (opener.on(client, 0, Draw(1, epoch, 0)) for epoch in (0, 1))
    assert opener.on(client, 1, Draw(1, 0, 0)) == one != other
    assert sorted(one) == list(range(100, 112))


@pytest.mark.slow
def test_a_worker_does_not_grow_with_each_opening(client, cluster):
    with client.strategy.scope():
        base = tf.Variable(100, dtype=tf.int64)
    opener = Opener(lambda: shuffled().take(2).map(lambda _: base + number()))
    process = psutil.Process(cluster.pid("worker", 0))

    def usage_after(shards):
        for shard in shards:
            opener.on(client, 0, Draw(0, 0, shard))
        return np.array([process.memory_info().rss, process.num_threads()])

    before = usage_after(range(50))
    size, threads = usage_after(range(50, 300)) - before
    assert size < 3e6 and threads < 10


def test_dataset_ops_are_known_by_name():
    @tf.function
    def make():
        dataset = shuffled().shard(2, 0).skip(1).take(9).map(tf.abs).batch(2).unbatch()
        dataset = dataset.map(tf.abs, num_parallel_calls=2, deterministic=False)
        return dataset.interleave(Dataset.range, num_parallel_calls=2)

    nodes = nodes_of(make.get_concrete_function().graph.as_graph_def())
    kinds = [node.op for node in nodes]
    assert dataset_ops.CUTS <= set(kinds)
    assert sum(kind in dataset_ops.MAPS for kind in kinds) == 3  # `unbatch` has one too
    assert sum(map(dataset_ops.spreads_elements, kinds)) == 2
    assert sum(map(dataset_ops.allows_any_order, nodes)) == 1
    assert [*filter(None, map(dataset_ops.seed_inputs, nodes))] == [(2, 3)]
    for node in nodes:
        dataset_ops.run_in_turn(node)
    assert not [node.op for node in nodes if "Parallel" in node.op]
