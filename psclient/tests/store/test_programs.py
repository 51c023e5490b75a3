"""A pull and a push give what NumPy would, for rows of any width, alone or joined."""

import numpy as np
import pytest

from psclient.store import specs
from psclient.store.specs import ADMITS, Access, Kind, RefusedError
from psclient.tests.store.rigs import Rig, look_up

ROWS, WIDTHS = 300, [1, 15, 16, 17, 48, 80]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [0, 1, 700])
def test_joined_rows_are_updated_and_looked_up_side_by_side(dtype, count):
    chance, firsts = np.random.default_rng(0), np.cumsum([0, *WIDTHS]).tolist()
    ids = chance.integers(-ROWS, ROWS, (len(WIDTHS), count))
    gradient = chance.normal(size=(count, firsts[-1])).astype(dtype)
    numbers = np.zeros(specs.NUMBER_COUNT)
    numbers[specs.RATE] = 0.5
    with Rig(2) as rig:
        tables = [rig.table(ROWS, width, dtype, 1) for width in WIDTHS]
        lookups = [
            Access(Kind.LOOK_UP, table, wraps=True, columns=(0, first, firsts[-1]))
            for table, first in zip(tables, firsts, strict=False)
        ]
        updates = [
            each._replace(kind=Kind.UPDATE_ROWS, rule=specs.ADAGRAD, slots=[rig.slot(t, 2).number])
            for each, t in zip(lookups, tables, strict=True)
        ]
        push = specs.encode([Access(Kind.NUMBERS, tables[0]), *updates])
        rig.link.run(push, [numbers, *ids, gradient])
        (joined,) = rig.link.run(specs.encode(lookups), [*ids])
        pieces = (np.split(each, firsts[1:-1], 1) for each in (gradient, joined))
        for table, own, given, found in zip(tables, ids, *pieces, strict=True):
            sums, squares = np.zeros((2, ROWS, table.width))
            np.add.at(sums, own, given)
            np.add.at(squares, own, given**2)
            expected = 1 - 0.5 * sums / np.sqrt(2 + squares)
            np.testing.assert_allclose(rig.read(table), expected, atol=1e-5)
            np.testing.assert_allclose(found, expected[own], atol=1e-5)


def test_joined_lookups_refuse_ids_that_do_not_fit_before_any_is_admitted():
    with Rig(1) as rig:
        dynamic, fixed = rig.table(9, 2, admission=(1, specs.NEVER)), rig.table(5, 2)
        program = specs.encode(
            [
                Access(Kind.LOOK_UP, dynamic, ADMITS, columns=(0, 0, 4)),
                Access(Kind.LOOK_UP, fixed, wraps=True, columns=(0, 2, 4)),
            ]
        )
        with pytest.raises(RefusedError, match="has 3 ids, but .* concatenated with those of 2"):
            rig.link.run(program, [np.int64([1, 2]), np.int64([1, 2, 3])])
        with pytest.raises(RefusedError, match=r"The ids \[-6 5\] are not in \[0, 5\)"):
            rig.link.run(program, [np.int64([1, 2, 3]), np.int64([-5, -6, 5])])
        assert not len(rig.entries(dynamic))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int8", "bfloat16"])
def test_writes_of_whole_values_keep_their_order_in_any_type(dtype):
    with Rig(2) as rig:
        table, values = rig.table(5, 7, dtype, 9), np.arange(35).astype(dtype)
        program = specs.encode([Access(kind, table) for kind in (Kind.ADD, Kind.SET, Kind.ADD)])
        rig.link.run(program, [values] * 3)
        assert rig.read(table).ravel().tolist() == [*range(0, 70, 2)]


def test_a_table_that_evicts_finds_each_id_that_it_holds():
    """The table is large enough for blocks of ids, and for tags that are alike."""
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, (30, 10_000))
    with Rig(1) as rig:
        table = rig.table(100_000, 1, fill=1, admission=(1, specs.NEVER))
        for batch in ids:
            look_up(rig.link, table, batch, ADMITS | specs.BEGINS_STEP)
        found = look_up(rig.link, table, ids)
        assert found[20:].all() and not found[:20].any()
