"""Every form of lookup works on a partitioned table, and no whole table moves without a word."""

import keras
import keras_rs
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.keras.model_pairs import IN_ORDER, assert_close, on_cluster
from psclient.tests.models import partitioner
from psclient.tests.support import loopback_bytes

layers, nn, optimizers = keras.layers, tf.nn, keras.optimizers
ROWS, WIDTH = 40_000, 8  # 1.28 MB
LAST = ROWS - 1
IDS = tf.ragged.constant([[1, LAST, 1], [20_000], [0, 13_334, 20_000, 7]], tf.int64)
TARGETS = np.float32([1, 0, 2])


def weights_for(ids):
    return ids.with_values(tf.cast(ids.values % 3 + 1, tf.float32))


def sampled(loss, table, ids):
    values = tf.constant([3, LAST, 25_000], tf.int64), tf.ones([3, 1]), tf.ones([3])
    labels, biases = ids.to_tensor()[:, :1], tf.zeros([ROWS])
    return loss(table, biases, labels, tf.ones([3, WIDTH]), 3, ROWS, sampled_values=values)


def stored(table):
    """The TensorFlow variable. Some lookups take no Keras variable, even in plain Keras."""
    return table.value if isinstance(table, keras.Variable) else table


def sparse_ids(ids):
    sparse = ids.to_sparse()
    sparse.set_shape([3, 4])
    return sparse


BY_FUNCTION = {
    "gather": lambda table, ids: tf.gather(table, ids.to_tensor()),
    "ragged gather": tf.gather,
    "lookup": lambda table, ids: nn.embedding_lookup(table, ids.to_tensor(), max_norm=0.1),
    "ragged lookup": nn.embedding_lookup,
    "sparse": lambda t, ids: nn.embedding_lookup_sparse(stored(t), ids.to_sparse(), None),
    "weighted": lambda t, ids: nn.embedding_lookup_sparse(
        stored(t), ids, weights_for(ids), "sqrtn"
    ),
    "safe": lambda t, ids: nn.safe_embedding_lookup_sparse(
        tf.convert_to_tensor(t), ids.to_sparse()
    ),
    "sampled softmax": lambda table, ids: sampled(nn.sampled_softmax_loss, table, ids),
    "nce": lambda table, ids: sampled(nn.nce_loss, table, ids),
}
BY_LAYER = {
    "dense": (layers.Embedding, lambda ids: [ids.to_tensor() - 1]),
    "ragged": (layers.Embedding, lambda ids: [ids]),
    "sparse": (layers.Embedding, lambda ids: [sparse_ids(ids)]),
    "reduce": (keras_rs.layers.EmbedReduce, lambda ids: [ids, weights_for(ids)]),
    "sparse reduce": (keras_rs.layers.EmbedReduce, lambda ids: [sparse_ids(ids)]),
}


class EveryLookup(keras.Model):
    """Has a table of its own for each form of lookup."""

    def __init__(self):
        super().__init__()
        self.tables = [self.add_weight((ROWS, WIDTH), "uniform") for _ in BY_FUNCTION]
        self.lookups = [kind(ROWS, WIDTH) for kind, _ in BY_LAYER.values()]
        for layer in self.lookups:
            layer.build()
        self.built = True
        self.compile(optimizers.Adagrad(0.1), "mse", jit_compile=False)

    def call(self, ids):
        found = [f(table, ids) for f, table in zip(BY_FUNCTION.values(), self.tables, strict=True)]
        for layer, (_, arguments) in zip(self.lookups, BY_LAYER.values(), strict=True):
            found.append(layer(*arguments(ids)))
        return sum(tf.reduce_sum(each, [*range(1, each.shape.rank)]) for each in found) / 10

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(batch[0]) - batch[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@pytest.fixture(scope="module")
def three_ps():
    with psclient.LocalCluster(workers=1, ps=3) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def local_weights():
    """The weights of `EveryLookup` in plain Keras, before and after three steps."""
    model = EveryLookup()
    before, step = model.get_weights(), tf.function(model.train_step)
    for _ in range(3):
        step((IDS, TARGETS))
    return before, model.get_weights()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*reads or writes all of")
@pytest.mark.parametrize("ps", [1, 2, 3])
def test_each_lookup_moves_only_its_rows_and_trains_as_in_keras(
    local_weights, connect, three_ps, ps
):
    spec = {"worker": three_ps.spec["worker"], "ps": [three_ps.spec["ps"][i] for i in range(ps)]}
    model, trainer = on_cluster(connect(spec, variable_partitioner=partitioner(ps)), EveryLookup)
    model.set_weights(local_weights[0])
    data = tf.data.Dataset.from_tensors((IDS, TARGETS))
    trainer.fit(data, **IN_ORDER)
    assert loopback_bytes(lambda: trainer.fit(data.repeat(2), **IN_ORDER)) < 4 * ROWS * WIDTH
    assert_close(model.get_weights(), local_weights[1])


def test_each_lookup_works_on_a_partitioned_variable_of_tensorflows_own(solo):
    client, start = solo(variable_partitioner=partitioner(3)), tf.random.normal([ROWS, WIDTH])
    with client.strategy.scope():
        table = tf.Variable(start, name="items")

    def look_up(table):
        return [tf.reduce_sum(f(table, IDS) ** 2) for f in BY_FUNCTION.values()]

    step = tf.function(lambda: look_up(table), autograph=False)
    assert_close(client.schedule(step).fetch(), [each.numpy() for each in look_up(start)])
    assert loopback_bytes(lambda: client.schedule(step).fetch()) < ROWS * WIDTH


def test_a_sparse_lookup_pools_rows_of_the_whole():
    def look_up(table):
        ids = tf.SparseTensor(tf.zeros([1, 2], tf.int64), [1], [1, 1])
        return nn.embedding_lookup_sparse(table, ids, None)

    graph = tf.function(look_up).get_concrete_function(tf.ones([2, 2])).graph
    assert graph.inputs[0].consumers()[0].type == "SparseSegmentMean"


def recommender(optimizer, **options):
    table = layers.Embedding(ROWS, WIDTH, name="items", **options)
    model = keras.Sequential([keras.Input((), dtype="int64"), table, layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def test_a_call_in_the_client_moves_only_its_rows(solo):
    model, _ = on_cluster(solo(variable_partitioner=partitioner(2)), lambda: recommender("sgd"))
    table, whole = model.layers[0], model.get_weights()[0]
    for ids in IDS.to_tensor(), IDS, sparse_ids(IDS):
        expected = keras.ops.take(whole, ids, 0)
        assert loopback_bytes(lambda ids=ids: table(ids)) < whole.nbytes / 4
        assert tf.reduce_all(table(ids) == expected)


@pytest.mark.parametrize("parts", [1, 2])
def test_an_id_out_of_range_names_its_table(solo, parts):
    client = solo(variable_partitioner=partitioner(parts))
    model, _ = on_cluster(client, lambda: recommender("sgd"))
    for look_up in model.layers[0], lambda ids: nn.embedding_lookup(model.weights[0], ids):
        client.schedule(tf.function(look_up, autograph=False), (tf.constant([3, 50_000]),))
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)50000.*items/embeddings"):
            client.join()


def custom_step(model):
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(ids) - 1) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return step


@pytest.mark.parametrize(
    ("optimizer", "lazy"),
    [
        (lambda: optimizers.Adagrad(0.1), False),
        (lambda: optimizers.Adagrad(0.1, weight_decay=keras.Variable(0.1)), False),
        (lambda: optimizers.Adam(0.1), False),
        (lambda: optimizers.Adam(0.1), True),
    ],
    ids=["Adagrad", "decay", "Adam", "lazy Adam"],
)
@pytest.mark.filterwarnings("error:.*reads or writes all of")
def test_a_custom_loop_updates_by_rows_and_is_lazy_only_if_asked(solo, optimizer, lazy):
    client = solo(variable_partitioner=partitioner(2), lazy_updates=lazy)
    (model, _), local = (
        on_cluster(client, lambda: recommender(optimizer())),
        recommender(optimizer()),
    )
    local.set_weights(model.get_weights())
    step = tf.function(lambda ids: client.strategy.run(custom_step(model), (ids,)), autograph=False)
    first, second = np.int64([1, LAST, 1]), np.int64([2, LAST, 2])
    client.schedule(step, (first,)).fetch()
    custom_step(local)(first)
    row = local.get_weights()[0][1]

    client.run_epoch(step, psclient.ShardedDataset.from_arrays(second, 3, shuffle=False))
    custom_step(local)(second)
    expected = local.get_weights()
    if lazy:
        expected[0][1] = row
    assert_close(model.get_weights(), expected)
    assert loopback_bytes(lambda: client.schedule(step, (first,)).fetch()) < ROWS * WIDTH


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("adagrad", {"embeddings_regularizer": "l2"}),
        ("sgd", {"embeddings_constraint": "unit_norm"}),
        ("adadelta", {}),
    ],
    ids=["regularizer", "constraint", "optimizer"],
)
def test_a_step_that_uses_a_whole_table_is_named_once_and_diagnosed(solo, optimizer, options):
    client = solo(variable_partitioner=partitioner(2))
    _, trainer = on_cluster(client, lambda: recommender(optimizer, **options))
    text = r"all of \S*items/embeddings \([\d.]+ MB\) in each step"
    with pytest.warns(UserWarning, match=f"{text}.*activity_regularizer") as caught:
        trainer.fit(np.arange(36), np.ones(36), batch_size=8, epochs=6, **IN_ORDER)
    assert sum("reads or writes" in str(each.message) for each in caught) == 1
    diagnosis = client.diagnose()
    assert diagnosis.bottleneck == "whole table" and "items/embeddings" in diagnosis.evidence


@pytest.mark.filterwarnings("error:.*reads or writes all of")
def test_a_penalty_on_the_rows_used_moves_only_those(solo):
    def make():
        return recommender(optimizers.SGD(1.0), activity_regularizer=keras.regularizers.L2(0.25))

    model, trainer = on_cluster(solo(variable_partitioner=partitioner(2)), make)
    model.layers[1].kernel.assign(np.zeros((WIDTH, 1)))
    expected = model.get_weights()[0]
    expected[LAST] /= 2
    trainer.fit(np.int64([LAST]), np.zeros(1), verbose=0)
    assert_close(model.get_weights()[0], expected)
