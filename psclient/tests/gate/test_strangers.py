"""Whole jobs of an ordinary user, in a network of their own, and who gets in."""

import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

import psclient
from psclient.tests.support import run_python

ROOT = Path(psclient.__file__).parents[1]
OWNER = 65_534
pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")]

# Its tasks listen on every interface, since their address is not on loopback.
JOB = """
import faulthandler, json, multiprocessing, os, sys, psclient.client, tensorflow as tf
from psclient.tests.gate.test_gates import trains

spec = {"ps": ["10.77.0.1:2222"], "worker": ["10.77.0.1:2223"]}
for job in spec:
    task = multiprocessing.get_context("fork").Process
    task(target=psclient.serve, args=(spec, job, 0), daemon=True).start()
faulthandler.dump_traceback_later(120)
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver
cluster = resolver(tf.train.ClusterSpec(spec), rpc_layer="grpc")
if sys.argv[1] == "own strategy":
    cluster = tf.distribute.ParameterServerStrategy(cluster)
with psclient.Client(psclient.LocalCluster(1) if sys.argv[1] == "local" else cluster) as client:
    url = client.dashboard(host="0.0.0.0")
    print(json.dumps([os.geteuid(), bool(trains(client)), url]), flush=True)
    input()
    client.export_trace(os.path.expanduser("~/trace.json"))
    print(bool(trains(client)), client.status(), flush=True)
    input()
"""

WATCHER = """
import json, pathlib, sys, psutil
from psclient.cluster.gate import tokens
from psclient.tests.ports import open_ports
from psclient.tests.support import python

job, prefix, home = sys.argv[1], json.loads(sys.argv[2]), pathlib.Path(sys.argv[3])
env = {"HOME": str(home), "XDG_CONFIG_HOME": "", "PSCLIENT_MADE_TOKEN": ""}
env["GRPC_FAIL_FAST"] = "use_caller"  # a strategy then waits for its servers
with open(home / "log", "w") as log:
    owner = python(job, sys.argv[4], prefix=prefix, env=env, stderr=log, cwd=home)
    assert (line := owner.stdout.readline()), (home / "log").read_text()
user, trained, url = json.loads(line)
family = [psutil.Process(owner.pid), *psutil.Process(owner.pid).children(recursive=True)]
answers = open_ports([each.pid for each in family], at_least=4)
print(file=owner.stdin, flush=True)
assert (status := owner.stdout.readline()), (home / "log").read_text()
seen = [url, status, *(word for each in family for word in each.cmdline())]
files = [path for path in home.rglob("*") if path.is_file() and path.name != "token"]
seen += [path.read_text(errors="replace") for path in files]
token = (home / ".config/psclient/token").read_text().strip()
leaks = [text for text in seen if token in text or tokens.derive(token, "gate") in text]
print(json.dumps([user, trained, answers, status.startswith("True"), leaks]))
"""

# The client's own server has been open since the strategy was made.
OWN_STRATEGY = """
import json, os, socket, psclient, tensorflow as tf
from psclient.tests import knocks
from psclient.tests.gate.test_gates import trains
from psclient.tests.ports import open_ports
from psclient.tests.support import python

spec = {"ps": ["10.77.0.1:2222"], "worker": ["10.77.0.1:2223"], "chief": ["10.77.0.1:2224"]}
servers = python(f'''
import tensorflow as tf
servers = [tf.distribute.Server({spec}, job, 0) for job in ("ps", "worker")]
print(flush=True), input()''')
servers.stdout.readline()
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver
cluster = tf.train.ClusterSpec(spec)
strategy = tf.distribute.ParameterServerStrategy(resolver(cluster, rpc_layer="grpc"))
before = open_ports([os.getpid()], at_least=1)
early = socket.create_connection(("127.0.0.1", 2224), 60, ("127.6.6.6", 0))  # of no task's host
early.recv(9)
client = psclient.Client(strategy)
try:
    early.sendall(knocks.grpc_call())
except OSError:
    pass
after = open_ports([os.getpid()], at_least=1)
early_is_answered = knocks.is_answered(early, b"/job:", 60)
print(json.dumps([before, after, early_is_answered, bool(trains(client))]), flush=True)
os._exit(0)
"""


def as_ordinary_user():
    """A prefix for a command. In mounts of its own, it can reach this Python and this checkout."""
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)})
    closed = {up for path in needed for up in [path, *path.parents] if not up.stat().st_mode & 1}
    steps = ["set -e", *(f"exec {3 + n}<{shlex.quote(str(at))}" for n, at in enumerate(needed))]
    steps += [f"mount -t tmpfs -o mode=755 none {shlex.quote(str(up))}" for up in closed]
    for number, path in enumerate(map(shlex.quote, map(str, needed))):
        steps += [f"mkdir -p {path}", f"mount -c --bind /proc/self/fd/{3 + number} {path}"]
    steps.append(f'exec setpriv --reuid {OWNER} --regid {OWNER} --clear-groups "$@"')
    return ["unshare", "--mount", "sh", "-c", "\n".join(steps), "sh"]


def isolated(script, *args):
    addressed = 'PATH=$PATH:/usr/sbin ip address add 10.77.0.1/32 dev lo && exec "$@"'
    out = run_python(script, *args, prefix=[ROOT / "tools/isolated.sh", "sh", "-c", addressed, ""])
    return json.loads(out.splitlines()[-1])


@pytest.mark.parametrize("target", ["resolver", "own strategy", "local"])
def test_an_ordinary_users_job_answers_no_other_user_or_host_and_shows_no_token(target):
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, OWNER, OWNER)
        found = isolated(WATCHER, JOB, json.dumps(as_ordinary_user()), home, target)
    assert found == [OWNER, True, [], True, []]


def test_with_plain_servers_and_the_users_strategy_the_client_admits_only_their_hosts():
    before, after, early_is_answered, trained = isolated(OWN_STRATEGY)
    assert "10.99.0.1:2224" in before and "10.99.0.1:2224" not in after
    assert trained and not early_is_answered
