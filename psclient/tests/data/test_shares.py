"""The share of the data that each worker reads, and the warning that all would read alike."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.servers import free_address
from psclient.tests.support import LIMIT, states, until, until_live, worker_index

Dataset = tf.data.Dataset


def sharded(dataset, context):
    return dataset.shard(context.num_input_pipelines, context.input_pipeline_id)


def own_numbers(context):
    return sharded(Dataset.range(60), context).repeat().batch(2)


def reader(client, source):
    """Returns a function that gives the next batch of each worker that it is told."""
    batches = iter(client.create_per_worker_dataset(source))
    take = tf.function(lambda batches: next(batches))
    return lambda *workers: [
        client.schedule(take, (batches,), worker=worker).fetch(LIMIT).tolist() for worker in workers
    ]


@pytest.fixture
def seeded():
    keras.utils.set_random_seed(1)
    yield
    tf.random.set_seed(None)


def test_each_worker_is_told_its_share(client):
    def distribute():
        return client.strategy.distribute_datasets_from_function(own_numbers)

    def by_slicing(context):
        rows = list(range(60))[context.input_pipeline_id :: context.num_input_pipelines]
        return Dataset.from_tensor_slices(rows).batch(2)

    traced, distributed = tf.function(distribute), distribute()
    for source in (
        own_numbers,
        by_slicing,
        tf.function(own_numbers),
        lambda input_context=None: own_numbers(input_context),
        distribute,
        traced,
        lambda: traced(),
        distributed,
        distributed,
    ):
        assert reader(client, source)(0, 1, 0) == [[0, 2], [1, 3], [4, 6]]


def test_a_generator_may_read_its_context_late(client):
    def dataset_fn(context):
        def numbers():
            yield [context.input_pipeline_id, context.num_input_pipelines]

        return Dataset.from_generator(numbers, output_signature=tf.TensorSpec([2], tf.int64))

    with pytest.warns(UserWarning, match="exists in the client only"):
        assert reader(client, dataset_fn)(0, 1) == [[0, 2], [1, 2]]


def test_a_function_that_ignores_the_figures_is_traced_once(client):
    calls = []

    def dataset_fn(context):
        calls.append(context)
        return Dataset.range(60).batch(context.get_per_replica_batch_size(2))

    assert reader(client, dataset_fn)(0, 1) == [[0, 1], [0, 1]]
    assert len(calls) == 1


def test_build_gives_a_share_but_all_of_a_distributed_dataset(client):
    def dataset_fn(context):
        return sharded(Dataset.range(6), context)

    total = tf.function(lambda dataset: dataset.reduce(np.int64(0), lambda a, b: a + b))
    distributed = client.strategy.distribute_datasets_from_function(dataset_fn)
    for source, totals in (dataset_fn, [6, 9]), (distributed, [15, 15]):
        built = client.create_per_worker_dataset(source).build()
        assert [client.schedule(total, (built,), worker=w).fetch(LIMIT) for w in (0, 1)] == totals


def test_shares_follow_workers_that_join_restart_and_leave(connect, servers):
    client = connect(servers.cluster(workers=2))
    with client.strategy.scope():
        table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(np.arange(60), np.arange(60)), -1
        )
    shares = reader(client, lambda context: own_numbers(context).map(table.lookup))
    whole = reader(client, lambda: Dataset.range(60).batch(2))
    reshaped = reader(
        client, lambda c: sharded(Dataset.range(60), c).repeat().batch(c.num_input_pipelines, True)
    )
    assert shares(0, 1) == [[0, 2], [1, 3]] and whole(0) == [[0, 1]]

    with pytest.warns(UserWarning, match="pipeline . of 3, .* Its elements are"):
        client.add_worker(servers.start("worker", 5))
        assert reshaped(0, 1, 5) == [[0, 2], [1, 3], [0, 2]]
    assert shares(0, 1, 5) == [[0, 3], [1, 4], [2, 5]]
    del reshaped

    servers.kill("worker", 1)
    until(lambda: states(client)[1] != "live")
    assert shares(0) == [[6, 9]]
    servers.start("worker", 1)
    until_live(client, 0, 1, 5)
    assert shares(0, 1, 5) == [[12, 15], [1, 4], [8, 11]]

    client.remove_worker(0)
    assert shares(1, 5) == [[0, 2], [1, 3]]
    assert whole(5) == [[0, 1]]


def test_the_share_of_an_absent_worker_is_given_out_after_worker_timeout(connect, cluster):
    spec = {"worker": [cluster.spec["worker"][0], free_address()], "ps": cluster.spec["ps"]}
    client = connect(spec, worker_timeout=2)
    figures = reader(client, lambda c: Dataset.from_tensors(c.num_input_pipelines).repeat())
    until(lambda: figures(0) == [1])


def test_a_worker_without_a_share_reads_all_of_a_repeated_dataset(client):
    def one_file(context):
        files = sharded(Dataset.range(1), context)
        return files.flat_map(lambda _: Dataset.range(4)).repeat().batch(2)

    def by_index(context):
        return Dataset.range([4][context.input_pipeline_id]).batch(2)

    distributed = client.strategy.distribute_datasets_from_function(one_file)
    for source, cause in [
        (one_file, "is empty"),
        (distributed, "is empty"),
        (lambda context: by_index(context).repeat(), "IndexError"),
    ]:
        with pytest.warns(UserWarning, match=f"(?s)Worker 1 .* 1 of 2, .* 0 of 1.*{cause}"):
            assert reader(client, source)(0, 1, 1) == [[0, 1], [0, 1], [2, 3]]
    with pytest.raises(psclient.errors.InputError, match="(?s)1 of 2.*IndexError"):
        reader(client, by_index)(1)


def test_the_end_of_another_iterator_is_not_taken_for_an_empty_share(client, recwarn):
    own = iter(client.create_per_worker_dataset(own_numbers))
    empty = iter(client.create_per_worker_dataset(lambda: Dataset.range(0)))
    client.schedule(tf.function(lambda a, b: next(a) + next(b)), (own, empty), worker=1)
    with pytest.raises(tf.errors.OutOfRangeError):
        client.join()
    assert not [warning for warning in recwarn if "pipeline" in str(warning.message)]


def warns_of_the_order(client, source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        client.create_per_worker_dataset(source)
    found = [warning for warning in caught if "in the same order" in str(warning.message)]
    assert [warning.filename for warning in found] in ([], [__file__])
    return bool(found)


def test_a_seeded_order_is_warned_of(client, seeded):
    def shuffled(seed=None):
        return Dataset.range(100).shuffle(100, seed)

    for source in (
        shuffled,
        shuffled(),
        client.strategy.experimental_distribute_dataset(shuffled().batch(2)),
        lambda: Dataset.list_files(__file__),
        lambda: Dataset.sample_from_datasets([Dataset.range(5), Dataset.range(9)]),
        lambda: Dataset.range(5).map(lambda _: tf.random.normal([])),
    ):
        assert warns_of_the_order(client, source)
    for source in (
        lambda: Dataset.range(100),
        lambda context: sharded(shuffled(), context),
        lambda context: shuffled(context.input_pipeline_id),
        lambda: shuffled().shard(2, worker_index()),
    ):
        assert not warns_of_the_order(client, source)
    tf.random.set_seed(None)
    assert warns_of_the_order(client, lambda: shuffled(3))
    assert not warns_of_the_order(client, shuffled)
    assert not warns_of_the_order(client, shuffled())
    assert not warns_of_the_order(client, lambda: shuffled(3).shuffle(10))


def test_one_worker_is_not_warned(solo, seeded):
    assert not warns_of_the_order(solo(), lambda: Dataset.range(100).shuffle(100))


def test_shards_of_a_seeded_shuffle_do_not_overlap(client, seeded):
    for source in (
        lambda context: sharded(Dataset.range(40).shuffle(40), context).batch(20),
        lambda: Dataset.range(40).shuffle(40).shard(2, worker_index()).batch(20),
    ):
        one, other = reader(client, source)(0, 1)
        assert one != sorted(one) and sorted(one + other) == list(range(40))


def test_the_trainer_takes_distributed_datasets(client):
    strategy = client.strategy

    def dataset_fn(context):
        ids = sharded(Dataset.range(400), context)
        return ids.batch(5).map(lambda ids: (ids, tf.ones([5, 1])))

    with strategy.scope():
        table = keras.layers.Embedding(400, 1, "zeros")
        model = keras.Sequential([keras.Input((), dtype="int64"), table])
        model.compile("sgd", "mse")
    trainer = psclient.keras.Trainer(model, client)
    from_function = strategy.distribute_datasets_from_function(dataset_fn)
    from_dataset = strategy.experimental_distribute_dataset(
        dataset_fn(tf.distribute.InputContext())
    )
    for x, steps in [
        (dataset_fn, 40),
        (from_function, 40),
        (lambda: strategy.distribute_datasets_from_function(dataset_fn), 40),
        (from_dataset, 40),
        (from_function, None),
    ]:
        model.set_weights([np.zeros((400, 1))])
        trainer.fit(x, steps_per_epoch=steps, verbose=0)
        assert np.count_nonzero(model.get_weights()[0]) == 5 * (steps or 80)
    assert trainer.predict(from_function, verbose=0).shape == (400, 1)
    loss = np.mean((model.get_weights()[0] - 1) ** 2)
    assert trainer.evaluate(from_dataset, verbose=0) == pytest.approx(loss, rel=1e-4)
