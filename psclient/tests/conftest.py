"""Clusters and clients that tests share. TensorFlow loads only for the tests that ask for one."""

import collections
import gc
import os
import signal
import statistics
import sys

import pytest

import psclient

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# A shell's background jobs ignore SIGINT, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Runs first the files in which most tests kill and restart servers.

    TensorFlow sends every function that the process has to each server that joins. So such a test
    takes several times as long after the others have run.
    """
    by_file = collections.defaultdict(list)
    for item in items:
        by_file[item.path].append(bool({"servers", "own_cluster"} & {*item.fixturenames}))
    items.sort(key=lambda item: -statistics.fmean(by_file[item.path]))


def pytest_collection_finish():
    """Takes what has been imported out of each later collection and search of the heap."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _own_configuration_folder(tmp_path_factory):
    """Keeps the tests from the stored token of whoever runs them."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("configuration"))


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


@pytest.fixture(scope="session")
def cluster():
    with psclient.LocalCluster(workers=2, ps=2) as cluster:
        yield cluster


@pytest.fixture
def connect():
    """Makes clients, and closes them after the test."""
    clients = []

    def connect(*args, **options):
        clients.append(psclient.Client(*args, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def client(connect, cluster):
    return connect(cluster)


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
