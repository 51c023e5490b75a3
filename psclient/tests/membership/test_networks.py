"""A cluster whose tasks are on hosts of their own, made of network and mount namespaces."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest

from psclient.tests.support import python, run_python

HOSTS = {"client": 1, "ps0": 2, "worker0": 3, "worker1": 4}
SPEC = {"ps": ["10.77.0.2:2222"], "worker": ["10.77.0.3:2222", "10.77.0.4:2222"]}

SERVER = """
import sys, tensorflow as tf
job, index, address = sys.argv[1:]
server = tf.distribute.Server({job: {int(index): address}}, job, int(index), "grpc")
sys.stdin.read()
import os; os._exit(0)
"""

CLIENT = """
import json, os, subprocess, sys
import psclient, tensorflow as tf
from psclient.tests.support import Gate, counter, states, until, until_live

spec, switch, private = json.loads(sys.argv[1]), sys.argv[2], sys.argv[3]
def link(worker, state):
    subprocess.run(["ip", "-n", switch, "link", "set", f"worker{worker}", state], check=True)

with psclient.Client(spec, min_workers=2) as client:
    # The workers must be able to call back to this process.
    seven = tf.function(lambda: tf.py_function(lambda: 7, [], tf.int32))
    assert client.schedule(seven).fetch() == 7

    batches = iter(client.create_per_worker_dataset(lambda: tf.data.Dataset.range(10)))
    gate = Gate(client)
    (value,) = gate.occupy()
    victim = value.worker
    link(victim, "down")
    until(lambda: gate.arrivals.numpy() == 2)
    assert states(client)[victim] == "lost"
    gate.open()
    assert value.fetch() == 1 - victim
    link(victim, "up")
    until_live(client, 0, 1)
    client.remove_worker(1 - victim)
    count = counter(client)
    step = tf.function(lambda batches: count.assign_add(5 + next(batches)))
    assert client.schedule(step, (batches,)).fetch() == 5

    # This directory is on a file system that only the client has.
    checkpointer = client.checkpoint(private, count=count)
    checkpointer.save()
    count.assign(0)
    assert checkpointer.restore() and count.numpy() == 5
print("done")
"""

CONFINED = """
import socket, subprocess, sys, psclient
from psclient.tfcompat.context import connected_spec

with psclient.Client() as client:
    jobs = connected_spec().values()
    ports = [address.split(":")[1] for tasks in jobs for address in tasks.values()]
    with socket.create_server(("0.0.0.0", 0)) as control:
        ports.append(str(control.getsockname()[1]))
        knock = "import socket, sys; socket.create_connection(('10.77.0.1', sys.argv[1]), 5)"
        neighbour = ["ip", "netns", "exec", sys.argv[1], sys.executable, "-S", "-c", knock]
        print([subprocess.run([*neighbour, port]).returncode == 0 for port in ports])
"""


def ip(*args):
    subprocess.run(["ip", *args], check=True, capture_output=True)


@pytest.fixture(scope="module")
def hosts():
    """The namespace of each host, and of the switch that joins them and nothing else."""
    names = {host: f"psclient-{os.getpid()}-{host}" for host in ("switch", *HOSTS)}
    with contextlib.ExitStack() as cleanup:
        for name in names.values():
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("making network namespaces needs root and iproute2")
            cleanup.callback(ip, "netns", "delete", name)
        switch = "-n", names["switch"], "link"
        ip(*switch, "add", "name", "hub", "up", "type", "bridge")
        for host, number in HOSTS.items():
            peer = "peer", "name", "eth0", "netns", names[host]
            ip(*switch, "add", "name", host, "master", "hub", "up", "type", "veth", *peer)
            ip("-n", names[host], "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                ip("-n", names[host], "link", "set", device, "up")
        yield names


def on(namespace):
    return ["ip", "netns", "exec", namespace]


def test_a_cut_link_and_a_directory_that_the_ps_cannot_see(hosts, tmp_path):
    with contextlib.ExitStack() as servers:
        for job, addresses in SPEC.items():
            for index, address in enumerate(addresses):
                server = python(SERVER, job, index, address, prefix=on(hosts[f"{job}{index}"]))
                servers.enter_context(server)
                servers.callback(server.kill)
        # `ip netns exec` gives its command mounts of its own.
        mount = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(tmp_path)]
        prefix = [*on(hosts["client"]), *mount]
        out = run_python(CLIENT, json.dumps(SPEC), hosts["switch"], tmp_path, prefix=prefix)
    assert out.strip() == "done" and not list(tmp_path.iterdir())


def test_a_local_cluster_and_its_client_cannot_be_reached_from_another_host(hosts):
    out = run_python(CONFINED, hosts["ps0"], prefix=on(hosts["client"]))
    assert out.strip() == str([False] * 4 + [True])
