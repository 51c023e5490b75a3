"""`LocalCluster`."""

import ipaddress
import os
import signal
import socket
import subprocess

import psutil
import pytest

import psclient
from psclient.cluster.spec import split_address
from psclient.tests.support import freeze_process, is_running, python, until


def pids(cluster):
    return [cluster.pid(job, index) for job, tasks in cluster.spec.items() for index in tasks]


def test_each_task_is_a_process_with_a_loopback_address(cluster):
    assert len({os.getpid(), *pids(cluster)}) == 5
    for address in [*cluster.spec["worker"].values(), *cluster.spec["ps"].values()]:
        assert ipaddress.ip_address(split_address(address)[0]).is_loopback
        socket.create_connection(split_address(address), 10).close()
    with pytest.raises(ValueError, match="no /job:worker/task:7"):
        cluster.pid("worker", 7)


@pytest.mark.parametrize("options", [{"workers": 0}, {"ps": 0}, {"workers": "2"}])
def test_bad_counts(options):
    with pytest.raises(ValueError, match="must be a whole number above 0"):
        psclient.LocalCluster(**options)


def test_without_restart_a_dead_task_stays_dead_and_close_ends_even_a_frozen_one():
    with psclient.LocalCluster(workers=2, restart=False) as cluster:
        dead, frozen, _ = everyone = pids(cluster)
        os.kill(dead, signal.SIGKILL)
        freeze_process(frozen)
        until(lambda: not psutil.pid_exists(dead))
        with pytest.raises(RuntimeError, match="has died"):
            cluster.pid("worker", 0)
    assert not any(map(is_running, everyone))
    with pytest.raises(RuntimeError, match="closed"):
        cluster.scale(1)


def test_what_a_task_leaves_behind_does_not_stay_a_zombie():
    def train(client):
        pid = int(subprocess.check_output("setsid sleep 0.1 >/dev/null & echo $!", shell=True))
        return until(lambda: not psutil.pid_exists(pid))

    assert psclient.run(train, {"worker": 1, "ps": 1})


def test_nothing_outlives_an_owner_that_is_killed():
    script = "import psclient; cluster = psclient.LocalCluster(); print('up', flush=True); input()"
    with python(script) as owner:
        try:
            assert owner.stdout.readline() == "up\n"
            family = psutil.Process(owner.pid).children(recursive=True)
            family[-1].suspend()
        finally:
            owner.kill()
    assert len(family) == 7  # the fork server, and three tasks with their gates
    assert until(lambda: not any(is_running(process.pid) for process in family))
