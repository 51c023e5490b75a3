"""A Keras 3 variable in the store does what an ordinary one does, and loses no worker's write."""

import gc
import json
import subprocess

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import psclient
from psclient.tests.models import partitioner
from psclient.tests.support import LIMIT, Latch, python, until
from psclient.variables.stored.variable import StoredVariable

pytestmark = pytest.mark.shared_client
START = np.arange(12, dtype="float32").reshape(6, 2)
STEPS = 150


def stored(client, value, dtype=None, **options):
    with client.strategy.scope():
        variable = keras.Variable(value, dtype=dtype, **options)
    assert isinstance(variable.value, StoredVariable)
    return variable


def rows(values, ids):
    return tf.IndexedSlices(tf.constant(values, tf.float32), tf.constant(ids))


def use_in_every_way(v):
    """Returns what it reads between its writes."""
    seen = [tf.gather(v, [[5], [0]]), v.assign_add(tf.ones([6, 2])) + 0, tf.gather(v, [1, 1])]
    v.scatter_add(rows([[1, 2], [3, 4]], [4, 4])), v.scatter_sub(rows([[1, 2]], [0]))
    v.scatter_update(rows([[7, 7]], [2])), v.scatter_max(rows([[100, -100]], [3]))
    seen += [v.gather_nd([[3, 0]]), v[1:3, 0], tf.shape(v)]
    v.scatter_nd_add([[1, 1]], [0.5]), v[5].assign([0.0, 1.0]), v.assign(v * 0.5 - 1)
    for n in tf.range(3):
        if n > 0 and v[0, 0] < 50:
            v.assign_sub(tf.gather(v, [n] * 6))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(v**2) + tf.reduce_sum(tf.gather(v, [2]))
    return [*seen, tf.convert_to_tensor(tape.gradient(loss, v)), tf.identity(v)]


@pytest.mark.parametrize("how", ["eager", "traced", "scheduled", "plain callable"])
def test_it_gives_what_an_ordinary_variable_does(connect, cluster, how):
    client = connect(cluster, variable_partitioner=partitioner(3))
    variable, ordinary = stored(client, START), tf.Variable(START)
    step = tf.function(lambda: use_in_every_way(variable.value))
    found = {
        "eager": step.python_function,
        "traced": step,
        "scheduled": lambda: client.schedule(step).fetch(LIMIT),
        "plain callable": lambda: client.schedule(step.python_function).fetch(LIMIT),
    }[how]()
    for pair in zip([*found, variable], [*use_in_every_way(ordinary), ordinary], strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "bfloat16", "float64"])
def test_each_type_and_an_empty_shape(client, dtype):
    variables = [stored(client, "zeros", dtype, shape=s) for s in ((), (0, 2), (3, 0), (2, 1, 2))]
    ones = [tf.cast(tf.ones(variable.shape), dtype) for variable in variables]

    @tf.function(autograph=False)
    def step():
        before = [variable.value.value() for variable in variables]
        for variable, value in zip(variables, ones, strict=True):
            variable.assign(value)
        return before

    assert not any(map(np.any, client.schedule(step).fetch(LIMIT)))
    for variable, value in zip(variables, ones, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value.numpy(), strict=True)


def test_a_dataset_and_a_lock_can_use_it(client):
    variable = stored(client, 2.0)
    with tf.device("/job:ps/task:0"):
        section = tf.CriticalSection()

    @tf.function(autograph=False)
    def read():
        return next(iter(tf.data.Dataset.range(1).map(lambda _: variable.value + 0)))

    @tf.function(autograph=False)
    def add():  # by a sum that no rewrite could make atomic
        section.execute(lambda: variable.value.assign(tf.round(tf.sqrt((variable + 1) ** 2))) + 0)

    for _ in range(30):
        client.schedule(add)
    client.join(LIMIT)
    assert client.schedule(read).fetch(LIMIT) == 32


def test_an_op_that_cannot_reach_it_is_refused_by_name(client):
    variable = stored(client, START, name="ads")

    @tf.function(autograph=False)
    def step():
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=1.0, delta=START)

    with pytest.raises(ValueError, match="ads lives in the parameter store.*ResourceApply"):
        client.schedule(step)


def test_a_step_that_makes_variables_is_traced_again(client):
    made = []

    @tf.function(autograph=False)
    def step():
        if not made:
            made.append(keras.Variable("zeros", ()))
            made[0].assign_add(100)
        made[0].assign_add(1)

    for _ in range(3):
        client.schedule(step)
    client.join(LIMIT)
    assert isinstance(made[0].value, StoredVariable) and made[0].numpy() == 3


def test_two_workers_undo_none_of_each_others_writes(client):
    with client.strategy.scope():
        table = keras.layers.Embedding(STEPS, 1, "zeros", embeddings_constraint="non_neg")
        norm = keras.layers.BatchNormalization(momentum=0.99, center=False, scale=False)
        optimizer = keras.optimizers.Adadelta(rho=0.99)
        sgd, weight = keras.optimizers.SGD(1.0), keras.Variable("zeros", (1,))
        table.build(), norm.build((None, 1)), optimizer.build([weight]), sgd.build(table.weights)
    cells, pending, total, most = (stored(client, np.zeros(n, "float32")) for n in (2, 1, 1, STEPS))

    def train(number):
        with tf.GradientTape() as tape:
            loss = -tf.reduce_sum(table(number[None]))
        sgd.apply(tape.gradient(loss, table.weights), table.weights)
        norm(tf.ones([2, 1]), training=True)
        optimizer.apply([tf.ones([1])], [weight])
        cells.value.scatter_nd_add([[number % 2]], [1.0])
        taken = tf.identity(pending.value)
        pending.assign_sub(taken), total.assign_add(taken), pending.assign_add([1.0])
        for height in 1, 2:
            most.assign(tf.maximum(most, height * tf.one_hot(number, STEPS)))

    step = tf.function(lambda number: client.strategy.run(train, (number,)), autograph=False)
    values = [client.schedule(step, (tf.constant(n),), worker=n % 2) for n in range(STEPS)]
    client.fetch(values)
    assert table.embeddings.numpy().tolist() == [[1]] * STEPS
    for average in norm.moving_mean, optimizer.variables[2]:
        assert average.numpy() == pytest.approx(1 - 0.99**STEPS, rel=1e-4)
    assert cells.numpy().tolist() == [STEPS / 2] * 2 and (most.numpy() == 2).all()
    assert pending.numpy() + total.numpy() == STEPS


def test_steps_that_see_the_same_overflow_halve_the_loss_scale_once(client):
    latch, weight = Latch(client), stored(client, [1.0])
    with client.strategy.scope():
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 1024)
        optimizer.build([weight])

    def train():
        with tf.control_dependencies([optimizer.scale_loss(1.0)]):
            gradient = tf.cast(latch.wait(), tf.float32)[None] + np.inf
        optimizer.apply([gradient], [weight])

    step = tf.function(lambda: client.strategy.run(train), autograph=False)
    values = [client.schedule(step, worker=index) for index in (0, 1)]
    until(lambda: latch.arrivals.numpy() == 2)
    latch.open()
    client.fetch(values)
    assert optimizer.dynamic_scale.numpy() == 512 and weight.numpy() == 1


def test_nothing_is_written_after_an_error_or_a_cancel(client):
    count = stored(client, 0, "int64")

    @tf.function
    def spin():
        while count.value.assign_add(1) > 0:
            pass

    @tf.function
    def fail():
        tf.debugging.assert_negative(tf.random.uniform([]))

    for stop in client.cancel_all, lambda: client.schedule(fail, worker=1).exception(LIMIT):
        goal = count.numpy() + 20
        client.schedule(spin, worker=0)
        until(lambda goal=goal: count.numpy() > goal)
        if stop():
            with pytest.raises(tf.errors.InvalidArgumentError):
                client.join(LIMIT)
        assert len({int(count.numpy()) for _ in range(200)}) == 1


def resident(pid):
    return psutil.Process(pid).memory_info().rss


def test_a_variable_that_is_dropped_is_freed(client, cluster):
    pids = [cluster.pid("ps", index) for index in (0, 1)]
    variable = stored(client, "ones", shape=(1 << 19, 64))  # 128 MiB
    full = sum(map(resident, pids))
    del variable
    gc.collect()
    until(lambda: sum(map(resident, pids)) < full - (100 << 20))


CHIEF = """
import json, sys, keras, psclient
client = psclient.Client(json.loads(sys.argv[1]))
with client.strategy.scope():
    table = keras.Variable("ones", (1 << 19, 64))
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_a_chief_frees_what_the_one_that_it_replaces_held(connect):
    with psclient.LocalCluster(workers=1, ps=1) as cluster:
        spec = {job: [*tasks.values()] for job, tasks in cluster.spec.items()}
        with python(CHIEF, json.dumps(spec), stdin=subprocess.PIPE) as chief:
            assert chief.stdout.readline().strip() == "ready"
            chief.kill()
        before = resident(cluster.pid("ps", 0))
        with connect(cluster) as client:
            assert stored(client, 5).numpy() == 5
            until(lambda: resident(cluster.pid("ps", 0)) < before - (100 << 20))


def test_a_ps_that_pauses_keeps_its_values(connect, servers):
    client = connect(servers.cluster(workers=1, ps=1, token=""), ps_timeout=1)
    count = stored(client, 0)
    step = tf.function(lambda: count.assign_add(1) + 0)
    read = tf.function(lambda: count + 0)
    assert client.schedule(step).fetch(LIMIT) == client.schedule(read).fetch(LIMIT) == 1
    servers.freeze("ps", 0)
    with pytest.raises(psclient.ParameterServerFailureError):
        client.schedule(read)
        client.join(LIMIT)
    servers.thaw("ps", 0)
    client.recover()
    assert client.schedule(step).fetch(LIMIT) == 2


@pytest.mark.parametrize("write", ["assign", "assign_add"])
def test_a_write_that_the_client_gave_up_on_does_not_land_when_the_ps_thaws(
    connect, servers, write
):
    client = connect(servers.cluster(workers=1, ps=1, token=""), ps_timeout=1)
    count = stored(client, 1)
    getattr(count.value, write)(0)  # so that the ps has loaded all that it needs
    before = count.numpy()
    servers.freeze("ps", 0)
    with pytest.raises(tf.errors.UnavailableError):
        getattr(count.value, write)(100)
    servers.thaw("ps", 0)
    client.recover()
    assert count.numpy() == before
