"""How a server with `exit_when_done` ends.

Python aborts if a daemon thread comes back from TensorFlow while the interpreter exits. The scripts
keep the server's thread in TensorFlow for long enough to make that certain.
"""

import pytest

from psclient.tests.servers import free_address
from psclient.tests.support import LIMIT, run_python

SERVE = """
import sys, threading, time
import tensorflow as tf
import psclient
from psclient.cluster import exchange, usage
from psclient.cluster.gate import tokens
from psclient.membership import connection, job_outcome

def report_success():
    task = connection.identify(sys.argv[1], {limit}, tokens.shared())
    job_outcome._notify_dropped(task, sys.argv[1])

def lingering(function):
    def call(*args):
        result = function(*args)
        end = time.monotonic() + 1
        while time.monotonic() < end:
            tf.io.gfile.exists(".")
        return result
    return call

{change}
threading.Thread(target=report_success).start()
psclient.serve({{"ps": [sys.argv[1]]}}, "ps", 0, exit_when_done=True)
print("returned")
"""

SLOW_WAITER = "exchange.ServerExchange._read_needs = lingering(exchange.ServerExchange._read_needs)"
SLOW_METER = """
usage._MEASURE_SECONDS = usage._REST_FACTOR = 0
usage.UsageMeter.totals = lingering(usage.UsageMeter.totals)
"""


@pytest.mark.parametrize("change", [SLOW_WAITER, SLOW_METER], ids=["waiter", "meter"])
def test_it_exits_with_success_whatever_its_threads_are_doing(change):
    script = SERVE.format(change=change, limit=LIMIT)
    assert run_python(script, free_address(), limit=2 * LIMIT, warm=True) == "returned\n"
