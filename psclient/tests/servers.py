"""Servers such as users start themselves, and the signals that break them."""

import contextlib
import multiprocessing
import os
import signal

import portpicker

from psclient.cluster.gate import tokens
from psclient.cluster.spec import Task, split_address
from psclient.process_state import PROCESS
from psclient.tests.loopback import confine_to_loopback
from psclient.tests.support import freeze_process


def _serve(job, index, address, env, ready):
    import threading

    import tensorflow as tf

    from psclient.cluster import exchange
    from psclient.cluster import server as ours

    def end_with_parent():
        multiprocessing.parent_process().join()
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    if env:
        os.environ.update(env)
        exchange.__version__ = os.environ.get("VERSION_TO_CLAIM") or exchange.__version__
        tokens.require_shared()
        try:
            ours.serve_at(Task(job, index), *split_address(address), on_start=ready.send)
        finally:
            os._exit(1)
    server = tf.distribute.Server({job: {index: address}}, job, index, "grpc", start=False)
    confine_to_loopback(split_address(address)[1])
    server.start()
    ready.send(True)
    server.join()


class Farm:
    """Forks servers from a process that has imported TensorFlow already.

    A server is psclient's own if it is given a `token`, of which "" means the stored one. Otherwise
    it is plain.
    """

    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["psclient.cluster.server", __name__])
        self._processes = {}
        self.spec = {}

    def cluster(self, workers=2, ps=1, down=(), token=None):
        """Starts all but the workers in `down`, and returns the spec of all."""
        for job, count in (("worker", workers), ("ps", ps)):
            self.spec[job] = {index: free_address() for index in range(count)}
            for index in range(count):
                if job == "ps" or index not in down:
                    self.start(job, index, token=token)
        return {job: dict(tasks) for job, tasks in self.spec.items()}

    def start(self, job, index, address=None, token=None, version=""):
        address = self.spec[job][index] = address or self.spec[job].get(index) or free_address()
        ours, theirs = self._context.Pipe()
        env = token is not None and {
            "PSCLIENT_TOKEN": token,
            "PSCLIENT_MADE_TOKEN": "",
            "VERSION_TO_CLAIM": version,
            "XDG_CONFIG_HOME": os.environ["XDG_CONFIG_HOME"],
        }
        process = self._context.Process(target=_serve, args=(job, index, address, env, theirs))
        process.start()
        theirs.close()
        self._processes[job, index] = process
        assert ours.poll(60) and ours.recv()
        return address

    def pid(self, job, index):
        return self._processes[job, index].pid

    def kill(self, job, index):
        process = self._processes.pop((job, index))
        process.kill()
        process.join()

    def restart(self, job, index, address=None, token=None, version=""):
        self.kill(job, index)
        return self.start(job, index, address, token, version)

    def freeze(self, job, index):
        freeze_process(self.pid(job, index))

    def thaw(self, job, index):
        os.kill(self.pid(job, index), signal.SIGCONT)

    def reset(self):
        from psclient.membership import connection

        if PROCESS.client:
            PROCESS.client.close()
        for task in self._processes:
            with contextlib.suppress(ProcessLookupError):
                self.thaw(*task)
        if self.spec:
            connection.disconnect(self.spec)
        for task in list(self._processes):
            self.kill(*task)
        self.spec = {}

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.reset()


def free_address():
    return f"127.0.0.1:{portpicker.pick_unused_port()}"
