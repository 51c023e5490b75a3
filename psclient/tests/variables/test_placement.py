"""How "auto" splits and places variables, and when a model is refused or warned about."""

import dataclasses
import pickle
import random
import warnings

import keras
import pytest
import tensorflow as tf

import psclient
from psclient.launch.task_spec import memory_limit
from psclient.store.plan import Load, crowded_task, part_rows, plan
from psclient.variables import capacity

CRITEO = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194]
CRITEO += [27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
SIZES = {
    "whole": CRITEO,
    "capped": [min(rows, 200_000) for rows in CRITEO],
    "hundredth": [-(-rows // 100) for rows in CRITEO],
}


def place(tables, tasks):
    loads = [Load()] * tasks
    for rows in tables:
        chosen = plan(rows, 64, loads)
        for task, count in zip(chosen, part_rows(rows, len(chosen)), strict=True):
            loads[task] = Load(loads[task].bytes + 64 * count, loads[task].parts + 1)
    return loads


@pytest.mark.parametrize("tasks", [2, 3, 4, 8])
@pytest.mark.parametrize("sizes", SIZES)
def test_criteos_tables_are_even_in_any_order(sizes, tasks):
    tables, shuffle = [*SIZES[sizes]], random.Random(0).shuffle
    for _ in range(20):
        held, parts = zip(*place(tables, tasks), strict=True)
        assert max(held) <= 1.1 * min(held)
        assert sum(parts) <= len(tables) + 9 * (tasks - 1) + 5
        shuffle(tables)


def test_only_what_must_be_split_is():
    assert len(plan(432, 2048, [Load()] * 4)) == 1
    assert len(plan(100_000, 64, [Load(1 << 30, 1)] * 4)) == 1
    assert plan(100_000, 64, [Load(6_400_000, 1), Load()]) == [1]
    assert plan(1 << 23, 256, [Load()] * 4) == [0, 1, 2, 3] * 2
    assert len(plan(1 << 30, 64, [Load()])) == 64
    assert plan(1, 1 << 32, [Load()] * 2) == plan(1, 0, [Load()] * 2) == [0]
    assert part_rows(11, 4) == [3, 3, 3, 2]


def test_a_task_is_crowded_when_it_has_most_and_far_more_than_its_share():
    cases = [9], [6, 4], [1, 9], [2, 6, 2], [4, 4, 0, 0]
    assert [crowded_task([*map(Load, held)]) for held in cases] == [None, None, 1, 1, None]


def test_tables_and_slots_are_evened_out_by_default(connect, cluster):
    with pytest.raises(ValueError, match=r"must be \"auto\" or a callable, not 'even'"):
        connect(cluster, variable_partitioner="even")
    client = connect(cluster)
    with client.strategy.scope():
        tables = [keras.Variable("uniform", (rows, 16)) for rows in SIZES["hundredth"]]
        optimizer = keras.optimizers.Adagrad()
        optimizer.build(tables)
    held = [ps.bytes for ps in client.status().ps.values()]
    assert sum(held) > 2 * 64 * sum(SIZES["hundredth"]) and max(held) <= 1.1 * min(held)


def test_one_warning_when_a_ps_holds_most_of_a_large_model(client, monkeypatch):
    monkeypatch.setattr(capacity, "_LARGE_MODEL_BYTES", 1 << 20)
    with client.strategy.scope():
        table = tf.Variable(tf.zeros(1 << 24))
    with pytest.warns(UserWarning, match=r'ps 0 holds 6\d\.\d MiB of .*partitioner="auto"'):
        client.schedule(tf.function(lambda: table[0])).fetch()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ps 0 holds")
        client.schedule(tf.function(lambda: table[1])).fetch()


def test_the_default_memory_is_a_limit_only_on_yarn():
    default = pickle.loads(pickle.dumps(dataclasses.replace(psclient.TaskSpec(), instances=2)))
    assert [memory_limit(default, on) for on in ("local", "ray", "YARN")] == [None, None, 2 << 30]
    assert memory_limit(psclient.TaskSpec(memory=2048), "local") == 2 << 30


def test_a_job_refuses_a_slot_that_does_not_fit_and_forgets_what_was_dropped():
    def train(client):
        with client.strategy.scope():
            for _ in range(3):
                cycle = [keras.Variable("zeros", (3 << 20,), name="ads")]
                cycle.append(cycle)
                del cycle
            table = keras.Variable("zeros", (3 << 20,), name="ads")
            keras.optimizers.Adagrad().build([table])

    tasks = {"worker": 1, "ps": psclient.TaskSpec(2, memory=10)}
    figures = r"ads_accumulator' of 12.0 MiB does not fit.* hold 12.0 MiB.* memory is 10.0 MiB"
    with pytest.raises(ValueError, match=figures):
        psclient.run(train, tasks, client_options={"variable_partitioner": "auto"})
