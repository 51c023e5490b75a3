"""The kernels are compiled once for each installation, and work in one that is read-only."""

import os
import shutil
from pathlib import Path

import pytest

import psclient
from psclient.tests.support import run_python

STEP = """
from psclient.store.kernels import serving
from psclient.tests.store.rigs import Rig, look_up, update
with Rig(1) as rig:
    table = rig.table(3, 1)
    update(rig.link, table, [1], [-2])
    assert look_up(rig.link, table, [1]) == 2
print(serving.serve.stats.cache_path, len(serving.serve.stats.cache_hits))
"""
SMALL_KERNEL = """
from psclient.store import plan
from psclient.store.kernels import routing
assert plan.buckets_of([1, 2]).tolist() == [37130, 38744]
print(routing.buckets.stats.cache_path)
"""


def test_a_later_process_compiles_nothing():
    exec(STEP, {})
    assert run_python(STEP).split()[-1] == "1"


@pytest.mark.slow
@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_installation_keeps_them_in_the_users_cache_or_not_at_all(tmp_path, has_home):
    """A file stands where each folder would be, which stops even root."""
    ignore = shutil.ignore_patterns("__pycache__", "samples")
    copy = shutil.copytree(Path(psclient.__file__).parent, tmp_path / "psclient", ignore=ignore)
    (copy / "store/kernels/__pycache__").touch()
    if not has_home:
        (tmp_path / "cache").touch()
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{SMALL_KERNEL}"
    where = run_python(script, env=env).strip()
    assert where.startswith(str(tmp_path / "cache")) if has_home else where == "None"
