"""Clusters and clients that tests share. TensorFlow loads only for the tests that ask for one."""

import collections
import contextlib
import gc
import os
import signal
import statistics
import subprocess
import sys
import types

import pytest

import psclient
from psclient.cluster.gate import tokens
from psclient.launch.process import fork_client
from psclient.process_state import PROCESS
from psclient.tests import warm
from psclient.timings import TIMINGS

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# A shell's background jobs ignore SIGINT, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_is_slow = []  # the marks of the running test


def pytest_collection_modifyitems(items):
    """Runs first the files in which most tests kill and restart servers.

    TensorFlow sends every function that the process has to each server that joins. So such a test
    takes several times as long after the others have run. Within a file, tests that use the same
    servers or share a client run together, since each change of either takes time.
    """

    def has_own_servers(item):
        return bool({"servers", "own_cluster"} & {*item.fixturenames})

    def order(item):
        shares = "client" in item.fixturenames and item.get_closest_marker("shared_client")
        return -fault_rates[item.path], item.path, not has_own_servers(item), not shares

    by_file = collections.defaultdict(list)
    for item in items:
        by_file[item.path].append(has_own_servers(item))
    fault_rates = {path: statistics.fmean(each) for path, each in by_file.items()}
    items.sort(key=order)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collects no garbage while the tests' modules import TensorFlow."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Takes all that is older than a module's tests out of each collection and heap search."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _warm_fork_servers():
    """Forks each fork server that would import TensorFlow from a process that has done so.

    A slow test gets the usual start, as does one that gives the tasks a Python or files.
    """

    def popen(command, **options):
        imports_tensorflow = "psclient.cluster.server" in command and command[0] == sys.executable
        is_usual = options["env"]["PYTHONPATH"].startswith(os.path.abspath(sys.path[0]))
        is_warm = imports_tensorflow and is_usual and not _is_slow
        return (warm.Popen if is_warm else subprocess.Popen)(command, **options)

    with pytest.MonkeyPatch.context() as patch:
        stand_in = types.SimpleNamespace(**{**vars(subprocess), "Popen": popen})
        patch.setattr(fork_client, "subprocess", stand_in)
        yield


def pytest_runtest_setup(item):
    _is_slow[:] = item.iter_markers("slow")


@pytest.fixture(autouse=True, scope="session")
def _own_configuration_folder(tmp_path_factory):
    """Keeps the tests from the stored token of whoever runs them."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("configuration"))
    tokens.shared()  # a process can show only the tokens that it had when it first connected


@pytest.fixture(autouse=True)
def _no_global_seed():
    """Takes back a test's global seed, which would change what later tests' random ops mean."""
    yield
    if tf := sys.modules.get("tensorflow"):
        from tensorflow.python.eager import context

        if context.global_seed() is not None:  # setting a seed empties the cache of kernels
            tf.random.set_seed(None)


@pytest.fixture(autouse=True)
def _no_garbage_of_earlier_tests(request):
    """Frees earlier tests' variables and functions, which each save and restart would handle."""
    if {"connect", "cluster", "servers"} & {*request.fixturenames}:
        gc.collect()


@pytest.fixture(autouse=True)
def _quick_faults(request, monkeypatch):
    """Has faults noticed and dealt with sooner, in each test that makes some and allows that."""
    makes_faults = {"servers", "own_cluster"} & {*request.fixturenames}
    if makes_faults and not request.node.get_closest_marker("default_timings"):
        for name in "check", "lookup", "abort":
            monkeypatch.setattr(TIMINGS, name, 0.2)


@pytest.fixture(scope="session")
def cluster():
    with psclient.LocalCluster(workers=2, ps=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def _kept():
    """Holds the client that the tests of a module share, between two of them."""
    with contextlib.ExitStack() as kept:
        yield kept


@pytest.fixture
def connect(_kept):
    """Makes clients, and closes them after the test."""
    clients = []

    def connect(*args, **options):
        _kept.close()
        clients.append(psclient.Client(*args, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def client(request, connect, cluster, _kept):
    """A client of the shared cluster. Tests with the mark `shared_client` pass theirs on."""
    if not request.node.get_closest_marker("shared_client"):
        yield connect(cluster)
        return
    if not (client := PROCESS.client):
        _kept.callback((client := psclient.Client(cluster)).close)
    yield client
    if not _is_as_new(client):
        _kept.close()


def _is_as_new(client):
    """Whether a client is open and idle, with no error, no checkpointer and both its workers."""
    with contextlib.suppress(Exception):
        workers = [member.state for member in client._membership.of_job("worker")]
        is_whole = workers == ["live", "live"] and not client._internals.checkpoints.by_directory
        return client.done() and is_whole
    return False


@pytest.fixture
def solo(connect, cluster):
    """Makes a client with one worker, on which closures run in order."""
    spec = cluster.spec
    return lambda **options: connect({"worker": [spec["worker"][0]], "ps": spec["ps"]}, **options)


@pytest.fixture(scope="session")
def _farm():
    from psclient.tests.servers import Farm

    with Farm() as farm:
        yield farm


@pytest.fixture
def servers(_farm):
    """Starts server processes, plain ones by default, which a test may kill, freeze and restart."""
    yield _farm
    _farm.reset()
