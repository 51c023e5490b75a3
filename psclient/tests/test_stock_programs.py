"""Programs that were written for the stock coordinator, with only the constructor changed."""

import json

import pytest

from psclient.tests.support import run_python

PROGRAM = """
import json, os, sys
os.environ["TF_USE_LEGACY_KERAS"] = "1"
import numpy as np, psclient, tensorflow as tf, tf_keras as keras

jobs = {job: list(tasks.values()) for job, tasks in json.loads(sys.argv[1]).items()}
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
    tf.train.ClusterSpec(jobs), rpc_layer="grpc")
strategy = tf.distribute.ParameterServerStrategy(
    resolver, tf.distribute.experimental.partitioners.FixedShardsPartitioner(2))

# The scope comes first, so the strategy has made a stock coordinator, which built the table.
with strategy.scope():
    lookup = keras.layers.StringLookup(vocabulary=["yes", "no"])
    model = keras.Sequential([
        keras.Input((1,), dtype=tf.int64), keras.layers.Embedding(3, 4), keras.layers.Flatten(),
        keras.layers.Dense(1, "sigmoid")])
    optimizer, accuracy = keras.optimizers.legacy.Adam(0.1), keras.metrics.BinaryAccuracy()

def dataset_fn(context=None):
    rows = tf.data.Dataset.from_tensor_slices(([["yes"], ["no"]], [[1.0], [0.0]]))
    return rows.repeat().batch(8).map(lambda words, labels: (lookup(words), labels))

@tf.function
def step(iterator):
    def replica(words, labels):
        with tf.GradientTape() as tape:
            predicted = model(words, training=True)
            loss = tf.nn.compute_average_loss(keras.losses.binary_crossentropy(labels, predicted))
        optimizer.minimize(loss, model.trainable_variables, tape=tape)
        accuracy.update_state(labels, predicted)
        return loss
    return strategy.reduce("SUM", strategy.run(replica, next(iterator)), axis=None)

coordinator = psclient.Client(strategy)

iterator = iter(coordinator.create_per_worker_dataset(
    tf.function(lambda: strategy.distribute_datasets_from_function(dataset_fn))))
for epoch in range(2):
    accuracy.reset_states()
    for _ in range(30):
        loss = coordinator.schedule(step, args=(iterator,))
    coordinator.join()
results = {"loop": [int(optimizer.iterations), float(accuracy.result()), float(loss.fetch()) < 0.1]}

with strategy.scope():
    other = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    other.compile(keras.optimizers.SGD(0.1), "mse", steps_per_execution=2, pss_evaluation_shards=3)
x = np.random.default_rng(0).normal(size=(96, 2)).astype("f")
data = tf.data.Dataset.from_tensor_slices((x, x.sum(1))).batch(8)
history = other.fit(data.repeat(), epochs=3, steps_per_epoch=20, validation_data=data, verbose=0)
results["fit"] = [int(other.optimizer.iterations), history.history["val_loss"][-1] < 0.01]
results["ours"] = other._cluster_coordinator is coordinator

def halves(context):
    rows = tf.data.Dataset.from_tensor_slices((x, x[:, 0]))
    return rows.shard(context.num_input_pipelines, context.input_pipeline_id).batch(8)

exact = other.evaluate(strategy.distribute_datasets_from_function(halves), verbose=0)
results["exact"] = bool(np.isclose(exact, np.mean((other(x)[:, 0] - x[:, 0]) ** 2), rtol=1e-4))

keras.utils.set_random_seed(1)
dropout = keras.layers.Dropout(0.5)
drop = tf.function(lambda: dropout(tf.ones([64]), training=True))
results["masks"] = len({coordinator.schedule(drop, worker=w).fetch().tobytes() for w in (0, 1)})
print(json.dumps(results))
"""


@pytest.mark.slow
def test_a_custom_loop_and_tf_keras_fit(cluster):
    results = json.loads(run_python(PROGRAM, json.dumps(cluster.spec), warm=True).splitlines()[-1])
    assert results == {
        "loop": [60, 1.0, True],
        "fit": [60, True],
        "ours": True,
        "exact": True,
        "masks": 2,
    }
