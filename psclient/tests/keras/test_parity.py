"""With one worker, models with tables get the weights of local Keras."""

import keras
import keras_rs
import numpy as np
import pytest
import tensorflow as tf

from psclient.keras import DynamicEmbedding, RowwiseAdagrad, Trainer
from psclient.tests.keras.model_pairs import IN_ORDER, assert_close, assert_same_fit, model_pair
from psclient.tests.keras.test_fit import BUILT_IN
from psclient.tests.models import partitioner

layers, optimizers, rs = keras.layers, keras.optimizers, keras_rs.layers
ROWS = 40
IDS = np.random.default_rng(0).zipf(1.3, (96, 3)) % ROWS
TARGETS = np.float32(IDS[:, :1] % 2)


class TablePerOptimizer(keras.Model):
    """A table for each optimizer, of which most rows miss most steps."""

    def __init__(self, make_optimizers):
        super().__init__()
        self.own = make_optimizers()
        self.tables = [layers.Embedding(ROWS, 2) for _ in self.own]
        self(IDS[:1])
        for table, optimizer in zip(self.tables, self.own, strict=True):
            optimizer.build(table.weights)
        self.compile(None)

    def call(self, ids):
        return [table(ids) for table in self.tables]

    def train_step(self, data):
        ids, targets = data
        for table, optimizer in zip(self.tables, self.own, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((tf.reduce_sum(table(ids), 1) - targets) ** 2)
            optimizer.apply(tape.gradient(loss, table.weights), table.weights)
        return {"last loss": loss}


def with_rules():
    falling = optimizers.schedules.CosineDecay(0.05, 30, warmup_target=0.1, warmup_steps=3)
    return [
        optimizers.SGD(0.1, weight_decay=0.2),
        optimizers.SGD(falling, momentum=0.9, nesterov=True, weight_decay=0.1, clipvalue=0.1),
        optimizers.Adagrad(0.1, weight_decay=0.1, global_clipnorm=0.3),
        optimizers.Adam(falling, clipnorm=0.3),
        optimizers.Adam(0.01, amsgrad=True),
        optimizers.AdamW(0.02, weight_decay=0.3),
        optimizers.Ftrl(falling, l1_regularization_strength=0.01, l2_regularization_strength=0.1),
        RowwiseAdagrad(0.1, weight_decay=0.1),
        optimizers.RMSprop(),
        optimizers.RMSprop(0.01, 0.99, centered=True, weight_decay=0.1),
        optimizers.RMSprop(falling, momentum=0.5, epsilon=0.01, weight_decay=0.1),
        optimizers.RMSprop(0.01, 0.99, momentum=0.8, centered=True),
    ]


def built_in():
    has_sparse_form = [kind for kind in BUILT_IN if kind.__name__ != "Muon"]
    return [kind(learning_rate=0.02) for kind in has_sparse_form]


@pytest.mark.parametrize("own", [with_rules, pytest.param(built_in, marks=pytest.mark.slow)])
def test_rows_that_miss_steps_catch_up(solo, own):
    client = solo(variable_partitioner=partitioner(2))
    local, model, trainer = model_pair(client, lambda: TablePerOptimizer(own))
    for fit in local.fit, trainer.fit:
        fit(IDS, TARGETS, batch_size=4, **IN_ORDER)
    for ours, theirs in zip(model.tables + model.own, local.tables + local.own, strict=True):
        for pair in zip(ours.variables, theirs.variables, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-3, atol=2e-5, err_msg=pair[0].path)


class Tied(keras.Model):
    """Scores every row with the table that it looks rows up in."""

    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(ROWS, 4, embeddings_regularizer="l1", mask_zero=True)
        self.reader = layers.Bidirectional(layers.LSTM(2, recurrent_regularizer="l2"))
        self(IDS[:1])

    def call(self, ids):
        state = self.reader(self.table(ids)) + self.table(ids[:, 0])
        return keras.ops.softmax(state @ keras.ops.transpose(self.table.embeddings))


@pytest.mark.slow
def test_tied_weights_regularizers_an_rnn_clipping_and_a_schedule(solo):
    def make():
        model, rate = Tied(), optimizers.schedules.ExponentialDecay(0.03, 2, 0.8)
        model.compile(
            optimizers.AdamW(rate, global_clipnorm=0.2), "sparse_categorical_crossentropy"
        )
        return model

    assert_same_fit(solo(variable_partitioner=partitioner(2)), make, IDS, IDS[:, 1], epochs=2)


class Ranker(keras.Model):
    def __init__(self):
        super().__init__()
        self.tables = [rs.EmbedReduce(ROWS, 4, combiner=how) for how in ("mean", "sqrtn")]
        self.cross, self.dots = rs.FeatureCross(projection_dim=2), rs.DotInteraction()
        self.correct, self.mine = rs.SamplingProbabilityCorrection(), rs.HardNegativeMining(3)
        self.unhit, self.score = rs.RemoveAccidentalHits(), layers.Dense(1)
        self(IDS[:8])

    def call(self, ids):
        user, item = (table(ids[:, n:]) for n, table in enumerate(self.tables))
        labels = tf.eye(tf.shape(ids)[0])
        logits = self.correct(user @ tf.transpose(item), tf.fill(tf.shape(ids)[:1], 0.1))
        logits, labels = self.mine(self.unhit(logits, labels, ids[:, 2]), labels)
        self.add_loss(tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, logits)))
        return self.score(tf.concat([self.cross(user, item), self.dots([user, item])], 1))


@pytest.mark.slow
def test_the_layers_of_keras_rs(solo):
    def make():
        model = Ranker()
        model.compile(optimizers.Adagrad(0.1), "mse", jit_compile=False)
        return model

    assert_same_fit(solo(variable_partitioner=partitioner(2)), make, IDS, TARGETS, epochs=2)


def test_plain_servers_give_them_too_and_name_what_needs_the_store(connect, servers):
    def make():
        table = layers.Embedding(ROWS, 2)
        model = keras.Sequential([keras.Input((3,), dtype="int64"), table, layers.Flatten()])
        model.add(layers.Dense(1))
        model.compile(optimizers.Adam(0.05), "mse")
        return model

    with pytest.warns(UserWarning, match="lazy_updates=True has no effect"):
        client = connect(servers.cluster(workers=1, ps=2), lazy_updates=True)
    local, _, trainer = assert_same_fit(client, make, IDS, TARGETS, batch_size=8)
    assert_close(trainer.predict(IDS, verbose=0), local(IDS).numpy())
    with client.strategy.scope(), pytest.raises(ValueError, match="ads cannot be made.*psclient"):
        DynamicEmbedding(2, 10, name="ads")
    with client.strategy.scope():
        model = make()
    with pytest.raises(ValueError, match="sync.*plain servers"):
        Trainer(model, client, "sync").fit(IDS, TARGETS, verbose=0)


def test_rowwise_adagrad_follows_its_definition(tmp_path):
    table, optimizer = keras.Variable("ones", (3, 2)), RowwiseAdagrad(0.5, 1, epsilon=0)
    gradient = tf.IndexedSlices(tf.constant([[1.0, 0], [1, 0], [1, 1]]), tf.constant([2, 2, 0]))
    optimizer.apply([gradient], [table])
    np.testing.assert_allclose(optimizer.variables[-1], [2, 1, 3])
    np.testing.assert_allclose(table, [[1 - 0.5 / 2**0.5] * 2, [1, 1], [1 - 3**-0.5, 1]], 1e-6)
    assert RowwiseAdagrad.from_config(optimizer.get_config()).initial_accumulator_value == 1
    with pytest.raises(ValueError, match="epsilon must be a number that is not negative"):
        RowwiseAdagrad(epsilon=-1)
