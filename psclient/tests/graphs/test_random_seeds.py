"""After a seed, each worker draws its own random numbers, and one worker draws TensorFlow's."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient.tests.support import LIMIT
from psclient.tfcompat.tracing.function_definitions import draws_from_a_seed


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(1)


def draw_in_every_way(count):
    """Returns a row of random numbers from each place in which a function can draw them."""
    looped = called = tf.zeros([8])
    inner = tf.function(lambda: tf.random.uniform([8]))
    for _ in tf.range(count):
        looped += tf.random.uniform([8])
        called += inner()
    whole = tf.function(lambda: tf.random.uniform([8]), experimental_attributes={"_noinline": True})
    return tf.stack(
        [
            tf.random.uniform([8]),
            tf.random.normal([8], seed=0),
            tf.random.shuffle(tf.range(100.0), seed=3)[:8],
            tf.reduce_sum(tf.nn.dropout(tf.reshape(tf.range(800.0), [100, 8]), 0.5), 0),
            tf.cond(count > 0, lambda: tf.random.uniform([8]), lambda: tf.zeros([8])),
            looped,
            called,
            whole(),
        ]
    )


def on(client, worker, fn, *args):
    return client.schedule(fn, args, worker=worker).fetch(LIMIT)


def all_differ(draws):
    """Returns whether each row of each draw differs from that row of every other draw."""
    return all((a != b).any(axis=-1).all() for a, b in itertools.combinations(draws, 2))


def test_each_worker_draws_its_own_numbers(client):
    draw, count = tf.function(draw_in_every_way), tf.constant(2)
    first, second, third, fourth = (on(client, worker, draw, count) for worker in (0, 1, 0, 1))
    assert all_differ([first, second, third, fourth])
    np.testing.assert_array_equal([first, third], [draw(count), draw(count)])


def test_keras_dropout_differs_though_workers_read_the_same_state(connect, cluster):
    client = connect(cluster, rewrite=False)
    with client.strategy.scope():
        dropout = keras.layers.Dropout(0.5, seed=4)
    state = dropout.seed_generator.state
    drop = tf.function(lambda: dropout(tf.ones([64]), training=True))
    masks = []
    for worker in 0, 1:
        state.assign([4, 0])
        masks.append(on(client, worker, drop))
        assert state.numpy().tolist() == [4, 1]
    assert all_differ(masks)
    local = keras.layers.Dropout(0.5, seed=4)(tf.ones([64]), training=True)
    assert (masks[0] == local.numpy()).all()


@pytest.mark.filterwarnings("ignore:.* is not a tf.function")
def test_an_op_seed_alone_and_a_function_in_a_plain_callable(client):
    tf.random.set_seed(None)
    draw = tf.function(lambda: tf.random.uniform([8], seed=5))
    assert all_differ([on(client, worker, lambda: draw()) for worker in (0, 1)])


@pytest.mark.filterwarnings("ignore:.* is not a tf.function", "ignore:Seed 1 from outer graph")
def test_a_resource_and_a_plain_callable_draw_their_own_numbers(client):
    def draw():
        traced = tf.function(lambda: tf.random.uniform([8], seed=5))
        numbers = tf.data.Dataset.range(50, output_type=tf.float32)
        noise = numbers.map(lambda _: tf.random.uniform([], seed=5))
        batches = [next(iter(each.batch(8))) for each in (numbers.shuffle(50, 5), noise)]
        return tf.stack([tf.random.uniform([8], seed=5), traced(), traced(), *batches])

    def split():
        return next(iter(tf.data.Dataset.range(50).shuffle(50, 5).take(8).batch(8)))

    built = [replica.fetch() for replica in client.create_per_worker_resource(draw).replicas]
    assert all_differ(built) and all_differ(built[1][1:3])
    np.testing.assert_array_equal(built[0], draw())
    assert all_differ([on(client, worker, draw) for worker in (0, 1)])
    one, other = (replica.fetch() for replica in client.create_per_worker_resource(split).replicas)
    assert one.tolist() == other.tolist()


def test_what_tensorflow_builds_on_each_worker_is_the_same_on_all(client):
    replicas = client._create_per_worker_resources(lambda: tf.random.uniform([8], seed=91))._values
    one, other = (replica.fetch() for replica in replicas)
    assert one.tolist() == other.tolist()


def test_equal_seeds_still_agree_on_each_worker_and_stateless_ops_on_all(client):
    @tf.function
    def draw():
        pair = [tf.random.shuffle(tf.range(50), seed=7) for _ in range(2)]
        order = next(iter(tf.data.Dataset.range(50).shuffle(50).take(40).batch(50)))
        return pair, tf.random.stateless_uniform([8], [1, 2]), order

    (one, *fixed), (other, *fixed_too) = (on(client, worker, draw) for worker in (0, 1))
    assert (one[0] == one[1]).all() and (other[0] == other[1]).all()
    assert (one[0] != other[0]).any()
    np.testing.assert_equal(fixed, fixed_too)


@pytest.mark.filterwarnings("ignore:Seed 1 from outer graph")
@pytest.mark.parametrize("kind", ["shuffle", "map"])
def test_a_dataset_that_a_step_makes_differs_by_worker(client, kind):
    @tf.function
    def draw():
        data = tf.data.Dataset.range(50)
        data = data.shuffle(50) if kind == "shuffle" else data.map(lambda _: tf.random.uniform([]))
        return next(iter(data.batch(50)))

    draws = [on(client, worker, draw) for worker in (0, 1)]
    assert all_differ(draws)
    np.testing.assert_array_equal(draws[0], draw())


def test_an_error_in_a_seeded_function_still_names_its_line(client):
    @tf.function
    def fail(count):
        for _ in tf.range(count):
            tf.debugging.check_numerics(tf.random.uniform([]) / 0, "not finite")

    with pytest.raises(tf.errors.InvalidArgumentError, match="test_random_seeds.py"):
        on(client, 1, fail, tf.constant(1))


def test_workers_that_join_or_restart_draw_new_numbers(connect, servers):
    client = connect(servers.cluster(workers=1))
    with client.strategy.scope():
        seeds = keras.random.SeedGenerator(4)

    @tf.function
    def draw(count):
        seeds.state.assign([4, 0])
        return tf.concat([draw_in_every_way(count), keras.random.normal([1, 8], seed=seeds)], 0)

    count = tf.constant(1)
    draws = [on(client, 0, draw, count)]
    client.add_worker(servers.start("worker", 1))
    draws.append(on(client, 1, draw, count))
    servers.restart("worker", 0)
    draws.append(on(client, 0, draw, count))
    assert all_differ(draws)


def test_stateful_random_ops_have_their_seeds_as_attributes():
    @tf.function
    def draw():
        tf.queue.RandomShuffleQueue(4, 0, tf.int32).enqueue(1)
        tf.random.stateless_uniform([], [1, 2])
        return tf.random.uniform([]), tf.random.categorical([[0.0]], 1)

    nodes = draw.get_concrete_function().graph.as_graph_def().node
    assert [node.op for node in nodes if draws_from_a_seed(node)] == [
        "RandomUniform",
        "Multinomial",
    ]
