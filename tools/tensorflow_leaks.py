"""Shows what plain TensorFlow keeps after a worker's restart, and after a function is dropped.

It does not import psclient. `docs/failures.md` states its figures beside psclient's.
"""

import functools
import gc
import multiprocessing
import os
import time
from collections.abc import Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import portpicker
import psutil
import tensorflow as tf
from tensorflow.python.eager import context

COUNT = 40
JOBS = {"worker": 1, "ps": 2, "chief": 1}


def serve(job: str, index: int, address: str) -> None:
    tf.distribute.Server({job: {index: address}}, job, index, "grpc").join()


def main() -> None:
    tf.get_logger().setLevel("ERROR")
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["tensorflow"])
    spec = {
        job: [f"localhost:{portpicker.pick_unused_port()}" for _ in range(count)]
        for job, count in JOBS.items()
    }

    def start(job: str, index: int = 0) -> psutil.Process:
        process = forks.Process(target=serve, args=(job, index, spec[job][index]), daemon=True)
        process.start()
        return psutil.Process(process.pid)

    def connect(*jobs: str) -> None:
        server_def = tf.train.ServerDef()
        server_def.CopyFrom(context.get_server_def())
        server_def.cluster.CopyFrom(
            tf.train.ClusterSpec({j: spec[j] for j in jobs}).as_cluster_def()
        )
        context.update_server_def(server_def)

    tasks = {"client": psutil.Process(), "worker": start("worker"), "ps": start("ps")}
    start("ps", 1)
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(spec), job_name="chief")
    variables = []
    for index in range(JOBS["ps"]):
        with tf.device(f"/job:ps/task:{index}"):
            variables.append(tf.Variable(0))
    with tf.device("/job:worker/task:0"):
        batches = iter(tf.data.Dataset.from_tensors(1).repeat())

    def step() -> tf.Tensor:
        batch = batches.get_next_as_optional().get_value()
        return variables[1].assign_add(variables[0] * 0 + batch) + 1

    def usage() -> np.ndarray:
        return np.array([(p.memory_info().rss / 1000, p.num_threads()) for p in tasks.values()])

    def run_and_drop(fn: Callable[[], tf.Tensor], count: int) -> np.ndarray:
        for _ in range(count):
            with tf.device("/job:worker/task:0"):
                tf.function(lambda: fn(), autograph=False)().numpy()
            gc.collect()
        return usage()

    def restart(count: int) -> np.ndarray:
        for _ in range(count):
            tasks["worker"].kill()
            connect("ps", "chief")
            tasks["worker"] = start("worker")
            connect("worker", "ps", "chief")
        time.sleep(1)
        return usage()

    gc.freeze()  # so that each collection is quick
    events = {
        "A dropped function of one ps": functools.partial(run_and_drop, lambda: variables[0] + 1),
        "A dropped step of an iterator and two ps": functools.partial(run_and_drop, step),
        "A restart": restart,
    }
    for event, repeat in events.items():
        before = repeat(COUNT // 4)
        for name, (size, threads) in zip(tasks, (repeat(COUNT) - before) / COUNT, strict=True):
            print(f"{event} leaves {size:.0f} kB and {threads:.1f} threads in the {name}.")


if __name__ == "__main__":
    main()
