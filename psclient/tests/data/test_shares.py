"""The share of the data that each worker reads, as workers come and go, and its random numbers."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.client import internals_of
from psclient.cluster.spec import Task
from psclient.tests.servers import free_address
from psclient.tests.support import LIMIT, counter, states, until, until_live, worker_index

Dataset = tf.data.Dataset
pytestmark = [
    pytest.mark.shared_client,
    pytest.mark.filterwarnings("ignore:Seed 1 from outer graph"),
]


def sharded(dataset, context):
    return dataset.shard(context.num_input_pipelines, context.input_pipeline_id)


def own_numbers(context):
    return sharded(Dataset.range(60), context).repeat().batch(2)


@tf.function(autograph=False)
def next_batch(batches):
    return next(batches)


def reader(client, source, step=next_batch):
    """Returns a function that gives the next batch of each worker that it is told."""
    batches = iter(client.create_per_worker_dataset(source))
    return lambda *workers: [
        client.schedule(step, (batches,), worker=worker).fetch(LIMIT).tolist() for worker in workers
    ]


def lose(client, servers, worker):
    servers.kill("worker", worker)
    until(lambda: states(client)[worker] != "live")


def rebuild(client, worker):
    """Has the client give up on a worker that is healthy, and waits until it is back."""
    membership = internals_of(client).membership
    member = membership.members[Task("worker", worker)]
    session = member.session
    membership.evict(member.channel, "was evicted by a test")
    until(lambda: member.session is not session and states(client)[worker] == "live")


@pytest.fixture
def seeded():
    keras.utils.set_random_seed(1)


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
    assert shares(0, 1, 0, 1, 0) == [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10]]
    assert whole(0) == [[0, 1]]

    with pytest.warns(UserWarning, match="pipeline . of 3, .* Its elements are"):
        client.add_worker(servers.start("worker", 5))
        assert reshaped(0, 1, 5) == [[0, 2], [1, 3], [0, 2]]
    assert shares(0, 1, 5) == [[6, 9], [7, 10], [8, 11]]  # the slowest had got to 8
    del reshaped

    lose(client, servers, 1)
    assert sorted(shares(0, 0, 5, 5))[:3] == [[12, 15], [13, 16], [14, 17]]
    servers.start("worker", 1)
    until_live(client, 0, 1, 5)
    assert shares(1) == [[19, 22]]

    client.remove_worker(0)
    assert shares(1, 5) == [[16, 18], [17, 19]]  # the slowest had got to 18
    assert whole(5) == [[0, 1]]


def test_a_lost_workers_share_is_handed_on_and_given_back(connect, servers):
    client = connect(servers.cluster(workers=2))
    endless = reader(client, own_numbers)
    finite = reader(client, lambda context: sharded(Dataset.range(10), context))
    whole = reader(client, lambda: Dataset.range(60))
    built = client.create_per_worker_dataset(lambda c: sharded(Dataset.range(6), c)).build()
    total = tf.function(lambda dataset: dataset.reduce(np.int64(0), lambda a, b: a + b))
    assert endless(0, 1, 1) == [[0, 2], [1, 3], [5, 7]]
    assert finite(0, 0, 0, 1) == [0, 2, 4, 1] and whole(0, 1, 1) == [0, 0, 1]

    lose(client, servers, 1)
    assert endless(0, 0, 0, 0) == [[4, 6], [9, 11], [8, 10], [13, 15]]
    assert finite(*[0] * 6) == [6, 3, 8, 5, 7, 9]
    assert whole(0, 0) == [1, 2]
    assert [client.schedule(total, (built,)).fetch(LIMIT) for _ in range(2)] == [6, 9]

    servers.start("worker", 1)
    until_live(client, 0, 1)
    assert endless(1, 0, 0) == [[17, 19], [12, 14], [16, 18]]
    assert whole(1) == [2]
    with pytest.raises(tf.errors.OutOfRangeError):
        finite(1)


def test_a_share_by_worker_index_is_handed_on(connect, servers):
    client = connect(servers.cluster(workers=2))
    numbers = reader(client, lambda: Dataset.range(60).shard(2, worker_index()).repeat())
    assert numbers(0, 1) == [0, 1]
    client.remove_worker(1)
    assert numbers(0, 0, 0, 0) == [2, 3, 4, 5]


def test_fit_trains_on_the_share_of_a_lost_worker(connect, servers):
    client = connect(servers.cluster(workers=2))
    with client.strategy.scope():
        table = keras.layers.Embedding(200, 1, "zeros")
        model = keras.Sequential([keras.Input((), dtype="int64"), table])
        model.compile("sgd", "mse")

    def dataset_fn(context):
        return sharded(Dataset.range(200), context).map(lambda n: (n, [1.0])).batch(10)

    kill = keras.callbacks.LambdaCallback(on_train_begin=lambda _: lose(client, servers, 1))
    trainer = psclient.keras.Trainer(model, client)
    trainer.fit(dataset_fn, steps_per_epoch=10, epochs=8, callbacks=[kill], verbose=0)
    assert np.count_nonzero(model.get_weights()[0]) == 200


def test_each_kind_of_dataset_goes_on_from_where_it_was(client):
    strategy = client.strategy

    def known():
        return Dataset.range(5).repeat().batch(1)

    def unknown():
        return Dataset.range(5).filter(lambda n: n >= 0).repeat().batch(1)

    readers = [
        reader(client, source)
        for source in (
            known,
            unknown,
            known(),
            unknown(),
            lambda: tf.function(unknown)(),
            lambda: unknown().filter(lambda _: True),
            lambda: Dataset.range(5).repeat().take(99).batch(1),
            strategy.experimental_distribute_dataset(unknown()),
            strategy.distribute_datasets_from_function(lambda _: unknown()),
        )
    ]
    for turn, expected in enumerate([[0, 1, 2], [3, 4, 0, 1, 2, 3, 4, 0], [1, 2], [3]]):
        if turn:
            rebuild(client, 1)
        for index, read in enumerate(readers):
            assert read(*[1] * len(expected)) == [[n] for n in expected], index


def test_a_rebuilt_share_skips_less_than_a_pass_and_the_reads_of_loops_count(client):
    @tf.function
    def read_many(batches):
        last, inner = next(batches), tf.function(lambda batches: next(batches))
        for _ in tf.range(501):
            next(batches)
            last = inner(batches)
        return last

    def with_count():  # how many elements this iterator has made
        return (
            Dataset.range(10)
            .filter(lambda n: n >= 0)
            .repeat()
            .enumerate()
            .map(lambda *pair: tf.stack(pair))
        )

    read = reader(client, with_count, read_many)
    assert read(1, 1) == [[1002, 2], [2005, 5]]
    rebuild(client, 1)
    assert read(1) == [[6 + 1002, 8]]


def test_nothing_is_skipped_where_that_would_lose_records(client):
    def generated():
        spec = tf.TensorSpec([], tf.int64)
        return Dataset.from_generator(lambda: range(8), output_signature=spec).repeat()

    def any_order():
        return Dataset.range(8).map(tf.abs, num_parallel_calls=2, deterministic=False)

    with pytest.warns(UserWarning, match="exists in the client only"):
        readers = [reader(client, generated)]
    readers += [reader(client, s) for s in (lambda: Dataset.range(8).shuffle(8), any_order)]
    for read in readers:
        read(1, 1, 1)
    rebuild(client, 1)
    for read in readers:
        assert sorted(read(*[1] * 8)) == list(range(8))


def test_a_dataset_from_outside_the_function_is_refused_at_once(client):
    outside = Dataset.range(8)
    with pytest.raises(ValueError, match="made outside it.*pass the dataset itself"):
        client.create_per_worker_dataset(lambda: outside.repeat())


def test_a_bad_record_before_the_place_does_not_fail_the_rebuild(client):
    def checked(n):
        return tf.cast(tf.debugging.check_numerics(1 / (n - 1), "bad") * 0, tf.int64) + n

    read = reader(client, lambda: Dataset.range(9).map(checked).repeat())
    assert read(1) == [0]
    with pytest.raises(tf.errors.InvalidArgumentError):
        read(1)
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.join()
    assert read(1, 1) == [2, 3]
    rebuild(client, 1)
    assert read(1) == [0]


def test_a_worker_that_is_lost_while_it_skips_leaves_the_place_as_it_was(
    connect, servers, tmp_path
):
    client = connect(servers.cluster(workers=1))
    closed = tmp_path / "closed"

    def wait(n):
        while tf.size(tf.io.matching_files(str(closed))) > 0:
            tf.io.write_file(str(tmp_path / "waiting"), "")
        return n

    read = reader(client, lambda: Dataset.range(9).map(tf.function(wait)).repeat())
    assert read(0, 0, 0) == [0, 1, 2]
    closed.touch()
    servers.restart("worker", 0)
    until((tmp_path / "waiting").exists)
    lose(client, servers, 0)
    closed.unlink()
    servers.start("worker", 0)
    assert read(0) == [3]


def test_finite_data_starts_again_when_it_is_divided_again(connect, cluster):
    client = connect(cluster.spec)
    read = reader(client, lambda context: sharded(Dataset.range(4), context))
    assert read(0, 1) == [0, 1]
    client.remove_worker(1)
    assert read(0, 0, 0, 0) == [0, 1, 2, 3]


def test_recover_takes_the_shares_back_to_the_checkpoint(connect, servers, tmp_path):
    client = connect(servers.cluster(workers=2))
    checkpointer = client.checkpoint(tmp_path, steps=counter(client))
    read = reader(client, own_numbers)
    assert read(0, 1, 1) == [[0, 2], [1, 3], [5, 7]]
    checkpointer.save()
    assert read(0, 1) == [[4, 6], [9, 11]]
    servers.restart("ps", 0)
    client.recover()
    until_live(client, 0, 1)
    assert read(0, 1) == [[4, 6], [9, 11]]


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


def test_a_seeded_dataset_differs_by_worker_and_after_a_rebuild(client, seeded):
    def shuffled():
        return Dataset.range(20).shuffle(20).repeat().batch(20)

    def noise():
        return Dataset.range(1).repeat().map(lambda _: tf.random.uniform([20], 0, 999, tf.int64))

    def sampled():
        parts = [Dataset.range(10), Dataset.range(10, 20)]
        return (
            Dataset.sample_from_datasets(parts, rerandomize_each_iteration=True).repeat().batch(20)
        )

    distributed = client.strategy.experimental_distribute_dataset(shuffled())
    sources = [shuffled, noise, sampled, shuffled(), noise(), distributed]
    readers = [reader(client, source) for source in sources]
    seen = [read(0, 1, 1) for read in readers]
    for source, batches in zip(sources[:3], seen, strict=False):
        assert batches[0] == next(iter(tf.function(source)())).numpy().tolist()
    assert [reader(client, source)(0, 1, 1) for source in sources] == seen
    rebuild(client, 1)
    for index, (read, batches) in enumerate(zip(readers, seen, strict=True)):
        assert all(a != b for a, b in itertools.combinations(batches + read(1, 1), 2)), index


def test_a_seeded_order_goes_on_exactly_within_its_first_pass(client, seeded):
    def shuffled(context):
        return sharded(Dataset.range(16), context).shuffle(8)

    readers = [reader(client, source) for source in (shuffled, lambda c: shuffled(c).repeat())]
    seen = [read(1, 1, 1) for read in readers]
    rebuild(client, 1)
    for read, numbers in zip(readers, seen, strict=True):
        assert sorted(numbers + read(*[1] * 5)) == list(range(1, 16, 2))


def test_shards_of_a_seeded_shuffle_do_not_overlap(client, seeded):
    def by_filter(context):
        numbered = Dataset.range(40).shuffle(40).enumerate()
        own = numbered.filter(lambda place, _: place % 2 == context.input_pipeline_id)
        return own.map(lambda _, n: n).batch(20)

    def by_slice(context):
        order = tf.random.shuffle(tf.range(40))
        return Dataset.from_tensors(order[context.input_pipeline_id :: 2])

    for source in (
        by_filter,
        by_slice,
        lambda context: sharded(Dataset.range(40).shuffle(40), context).batch(20),
        lambda: Dataset.range(40).shuffle(40).shard(2, worker_index()).batch(20),
    ):
        one, other = reader(client, source)(0, 1)
        assert one != sorted(one) and sorted(one + other) == list(range(40))


def test_the_trainer_takes_distributed_datasets(client):
    strategy = client.strategy

    def dataset_fn(context):
        ids = sharded(Dataset.range(120), context)
        return ids.batch(5).map(lambda ids: (ids, tf.ones([5, 1])))

    with strategy.scope():
        table = keras.layers.Embedding(120, 1, "zeros")
        model = keras.Sequential([keras.Input((), dtype="int64"), table])
        model.compile("sgd", "mse")
    trainer = psclient.keras.Trainer(model, client)
    from_function = strategy.distribute_datasets_from_function(dataset_fn)
    from_dataset = strategy.experimental_distribute_dataset(
        dataset_fn(tf.distribute.InputContext())
    )
    for x, steps in [
        (dataset_fn, 12),
        (from_function, 12),
        (lambda: strategy.distribute_datasets_from_function(dataset_fn), 12),
        (from_dataset, 12),
        (from_function, None),
    ]:
        model.set_weights([np.zeros((120, 1))])
        trainer.fit(x, steps_per_epoch=steps, verbose=0)
        assert np.count_nonzero(model.get_weights()[0]) == 5 * (steps or 24)
    assert trainer.predict(from_function, verbose=0).shape == (120, 1)
    loss = np.mean((model.get_weights()[0] - 1) ** 2)
    assert trainer.evaluate(from_dataset, verbose=0) == pytest.approx(loss, rel=1e-4)
