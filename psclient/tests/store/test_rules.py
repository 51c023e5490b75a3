"""Rows that catch up end where they would if each step had updated them all."""

import numpy as np
import pytest

from psclient.store import specs
from psclient.store.specs import ADAM, AMSGRAD, DECAYS, FTRL, MOMENTUM, SGD
from psclient.tests.store.rigs import Rig, look_up, update

ROWS, WIDTH = 60, 4
RULES = {
    "decay": (SGD, [], DECAYS),
    "Adagrad with decay": (specs.ADAGRAD, [1e-7], DECAYS),
    "momentum": (MOMENTUM, [0.9, 0], 0),
    "slow Nesterov with decay": (MOMENTUM, [0.99, 1], DECAYS),
    "Adam": (ADAM, [0.9, 0.999, 1e-7], 0),
    "AdamW": (ADAM, [0.9, 0.999, 1e-7], DECAYS),
    "Adam with a short memory": (ADAM, [0.9, 0.5, 1e-7], 0),
    "AMSGrad": (AMSGRAD, [0.9, 0.999, 1e-7], 0),
    "RMSprop": (specs.RMSPROP, [0, 0.9, 1e-7], 0),
    "centered RMSprop with decay": (specs.CENTERED, [0, 0.99, 1e-7], DECAYS),
    "RMSprop with momentum and decay": (specs.RMS_MOMENTUM, [0.5, 0.9, 1e-7], DECAYS),
    "centered RMSprop with momentum": (specs.CENTERED_MOMENTUM, [0.9, 0.95, 1e-7], 0),
    "Ftrl": (FTRL, [-0.5, 0.01, 0.1, 0, 0.1], 0),
    "Ftrl with shrinkage": (FTRL, [-0.5, 0.01, 0.1, 0.05, 0.1], DECAYS),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", RULES)
def test_sparse_updates_give_what_dense_ones_do(name, dtype):
    """The rate falls, and some rows miss more steps than the history has."""
    (rule, own, flags), chance = RULES[name], np.random.default_rng(0)
    start = 0.1 if rule in (FTRL, specs.ADAGRAD) else 0
    with Rig(2) as rig:
        tables = [rig.table(ROWS, WIDTH, dtype, 0.5) for _ in range(2)]
        count = specs.SLOT_COUNTS[rule]
        slots = [[rig.slot(table, start * (not n)) for n in range(count)] for table in tables]
        for step in range(1, 700):
            ids = np.unique(chance.zipf(1.6, 3) % ROWS)
            gradient = np.zeros((ROWS, WIDTH))
            gradient[ids] = chance.normal(size=(len(ids), WIDTH))
            numbers = 0.02 / (1 + step / 300), 0.1, step, *own
            update(rig.link, tables[0], ids, gradient[ids], rule, slots[0], numbers, flags)
            update(rig.link, tables[1], None, gradient, rule, slots[1], numbers, flags)
            if step % 333 == 0:
                found = [look_up(rig.link, table, range(0, ROWS, 7)) for table in tables]
                np.testing.assert_allclose(*found, rtol=1e-3, atol=2e-5)
        for pair in zip([tables[0], *slots[0]], [tables[1], *slots[1]], strict=True):
            is_rough = "shrinkage" in name and pair[0] is slots[0][1]
            np.testing.assert_allclose(*map(rig.read, pair), 1e-3, 5e-3 if is_rough else 2e-5)


def test_a_row_that_is_set_owes_nothing_for_earlier_steps():
    with Rig(1) as rig:
        table = rig.table(5000, 1, fill=1)
        for _ in range(3):
            update(rig.link, table, [0], [0], numbers=(1, 0.5), flags=DECAYS)
        rig.ask(0, "set", np.float32([8]), number=table.number, start=4000)
        update(rig.link, table, [0], [0], numbers=(1, 0.5), flags=DECAYS)
        assert look_up(rig.link, table, [4000, 4001])[:, 0] == pytest.approx([4, 1 / 16])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_changes_below_the_precision_of_a_row_count_on_average(dtype):
    with Rig(1) as rig:
        table = rig.table(1, 4000, dtype, 1)
        for _ in range(200):
            update(rig.link, table, [0], np.full(4000, -1e-4))
        assert rig.read(table).astype(float).mean() == pytest.approx(1.02, abs=1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_update_by_zero_keeps_every_value_of_half_precision(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with Rig(1) as rig, np.errstate(invalid="ignore"):
        table = rig.table(1 << 12, 16, dtype)
        rig.ask(0, "set", every, number=table.number)
        update(rig.link, table, None, np.zeros(1 << 16))
        np.testing.assert_equal(rig.read(table).ravel().astype(float), every.astype(float))
