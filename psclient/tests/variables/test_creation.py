"""Large variables are made part by part, and start as the whole would have."""

import warnings

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import psclient
from psclient.tests.models import partitioner
from psclient.variables import creation, initializers
from psclient.variables.registry import variable_registry

init = keras.initializers


@pytest.fixture
def all_large(monkeypatch):
    """Has a few kilobytes count as large, and has each part filled in several blocks."""
    monkeypatch.setattr(creation, "_LARGE_BYTES", 100)
    monkeypatch.setattr(initializers, "_BLOCK_BYTES", 300)


@pytest.fixture
def scope(connect, cluster):
    return connect(cluster, variable_partitioner=partitioner(3)).strategy.scope


def test_a_large_variable_starts_as_it_does_in_local_keras(scope, all_large):
    randoms = "RandomUniform RandomNormal TruncatedNormal GlorotUniform GlorotNormal HeNormal"
    randoms += " HeUniform LecunNormal LecunUniform Orthogonal"
    cases = [(getattr(init, name)(seed=7), (101, 3), "float32") for name in randoms.split()]
    for dtype in ("float64", "float16", "bfloat16"):
        cases += [(getattr(init, name)(seed=7), (101, 3), dtype) for name in randoms.split()[:3]]
    cases += [
        (init.VarianceScaling(2, "fan_out", "untruncated_normal", seed=1), (31, 3, 5), "float32"),
        (init.RandomNormal([1, 2, 3], 2), (101, 3), "float32"),
        (init.RandomUniform(), (101,), "float32"),
        (init.Orthogonal(2), (31, 2, 3), "float32"),
        (init.Orthogonal(), (4, 50), "float32"),
        (init.Identity(3), (41, 20), "float32"),
        (init.Constant(0.1), (101, 3), "float32"),
        (init.Constant([1, 2, 3]), (101, 3), "int64"),
        (init.Zeros(), (101, 3), "bool"),
        (init.Ones(), (101, 3), "float32"),
        (init.STFT(window=np.hanning(32)), (32, 1, 17), "float32"),
        (init.STFT("imag", None), (32, 1, 17), "float32"),
    ]
    for initializer, shape, dtype in cases:
        with warnings.catch_warnings(), scope():
            warnings.filterwarnings("error", "The initial value")
            variable = keras.Variable(initializer, shape, dtype)
        assert len(variable_registry().entry_of(variable).parts) == 3
        got, want = (np.float64(x.numpy()) for x in (variable, initializer(shape, dtype)))
        np.testing.assert_allclose(got, want, atol=2e-6, err_msg=f"{initializer} {dtype}")


def test_a_seed_generator_is_advanced_once(scope, all_large):
    ours, local = (init.RandomNormal(seed=keras.random.SeedGenerator(3)) for _ in range(2))
    for _ in range(2):
        with scope():
            variable = keras.Variable(ours, (50, 2))
        np.testing.assert_equal(variable.numpy(), local((50, 2)).numpy())


def test_what_cannot_be_split_is_built_once_in_the_client_with_a_warning(scope, all_large):
    values, devices = np.arange(400, dtype="float32").reshape(100, 4), []

    class Own(init.RandomNormal):
        def __call__(self, shape, dtype=None):
            devices.append(tf.zeros([]).device)
            return values

    for make in (
        lambda: keras.Variable(Own(), values.shape, name="own"),
        lambda: keras.Variable(init.Constant(values), values.shape, name="own"),
        lambda: tf.Variable(values, name="own"),
        lambda: tf.Variable(lambda: Own()(()), shape=values.shape, dtype="float32", name="own"),
    ):
        with pytest.warns(UserWarning, match="'own' cannot be .* 1,600 bytes") as seen, scope():
            variable = make()
        assert len(seen) == 1
        np.testing.assert_equal(variable.numpy(), values)
    assert len(devices) == 2 and not any("/job:ps" in device for device in devices)
    with pytest.raises(ValueError, match=r"has the shape \(100, 4\)"), scope():
        keras.Variable(Own(), (6, 4))


@pytest.mark.parametrize("large", [False, True])
def test_a_model_and_its_slots_can_be_made_in_the_first_step(connect, cluster, request, large):
    if large:
        request.getfixturevalue("all_large")
    client = connect(cluster, variable_partitioner=partitioner(3))
    with client.strategy.scope():
        layer = keras.layers.Embedding(50, 4, init.RandomNormal(seed=1), name="ads")
        optimizer = keras.optimizers.Adagrad()

    @tf.function
    def step():
        layer(tf.constant([1]))
        optimizer.build(layer.weights)

    client.schedule(step).fetch()
    np.testing.assert_equal(layer.embeddings.numpy(), init.RandomNormal(seed=1)((50, 4)).numpy())
    np.testing.assert_equal(optimizer.variables[-1].numpy(), np.full((50, 4), 0.1, "float32"))
    entry = variable_registry().entry_of(layer.embeddings.value)
    (slot,) = entry.slots
    assert entry.name == "ads/embeddings"
    assert [part.task for part in slot.parts] == [part.task for part in entry.parts]


def test_a_variable_that_is_built_late_is_named_by_its_path(scope):
    with scope(), keras.StatelessScope(), keras.name_scope("late"):
        variable = keras.Variable("ones", (6, 2), name="table")
    assert variable_registry().entry_of(variable.value).name == "late/table"


@pytest.mark.parametrize("how", [partitioner(2), "auto"])
def test_tf_keras_deferred_restores_and_saved_models(connect, cluster, tmp_path, all_large, how):
    import tf_keras

    def embedding():
        return tf_keras.layers.Embedding(40_000, 8)

    local = embedding()
    local.build(())
    path = tf.train.Checkpoint(layer=local).write(f"{tmp_path}/checkpoint")
    tf.saved_model.save(tf.train.Checkpoint(table=local.embeddings), f"{tmp_path}/model")
    scope = connect(cluster, variable_partitioner=how).strategy.scope
    with warnings.catch_warnings(), scope():
        warnings.filterwarnings("error", "The initial value")
        fresh, restored = embedding(), embedding()
        tf.train.Checkpoint(layer=restored).read(path)
        fresh.build(()), restored.build(())
        loaded = tf.saved_model.load(f"{tmp_path}/model")
    first, second = (part.numpy() for part in fresh.embeddings.variables)
    assert first.std() > 0.02 and (first != second).any()
    for table in (restored.embeddings, loaded.table):
        assert len(table.variables) == 2
        np.testing.assert_equal(table.numpy(), local.embeddings.numpy())


@pytest.mark.slow
def test_a_ps_needs_little_more_than_its_share(connect):
    def peak_mib(pid):
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[1]) >> 10 for line in status if "VmHWM" in line)

    with psclient.LocalCluster(1, 2) as cluster:
        client = connect(cluster, variable_partitioner="auto")
        pids = [cluster.pid("ps", index) for index in (0, 1)]
        before = [psutil.Process(pid).memory_info().rss >> 20 for pid in pids]
        with client.strategy.scope():
            table = keras.Variable("uniform", (1 << 20, 64))  # 256 MiB
            keras.optimizers.Adagrad().build([table])
        grown = np.subtract([*map(peak_mib, pids)], before)
    assert grown.min() > 250 and grown.max() < 1.4 * 256 + 32
