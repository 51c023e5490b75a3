"""A server is the same whether `serve` or an engine has started it."""

from psclient.tests.support import run_python

SCRIPT = """
import multiprocessing, os, socket
import psclient, pytest
from psclient.clusters.process.task_pipe import TaskPipe
from psclient.clusters.server import run_server
from psclient.clusters.spec import Task, split_address
from psclient.tests.servers import free_address
from psclient.tests.support import LIMIT, in_background, until

def listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(split_address(address)) == 0

def by_serve(job):
    address = free_address()
    in_background(psclient.serve, {job: [address]}, job, 0)
    until(lambda: listens(address))
    return address

def by_engine(job, former_address=None):
    ours, theirs = multiprocessing.Pipe()
    in_background(run_server, TaskPipe(Task(job, 0), "127.0.0.1", theirs), former_address)
    assert ours.poll(LIMIT)
    _, (address, _) = ours.recv()
    return address

for start in by_serve, by_engine:
    for job in "worker", "ps":
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        taken = start(job)
        print(job, os.environ["CUDA_VISIBLE_DEVICES"], flush=True)

with pytest.raises(OSError, match=f"cannot listen at {taken}"):
    psclient.serve({"ps": [taken]}, "ps", 0)
assert by_engine("ps", taken) != taken
os._exit(0)
"""


def test_both_ways_to_serve_hide_gpus_from_a_ps_and_notice_a_port_in_use():
    assert run_python(SCRIPT).splitlines() == ["worker 0", "ps -1"] * 2
