"""Shows what plain TensorFlow keeps after a worker's restart, and after a function is dropped.

It does not import psclient. `docs/failures.md` states its figures beside psclient's.
"""

import gc
import multiprocessing
import os
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import portpicker
import psutil
import tensorflow as tf
from tensorflow.python.eager import context

COUNT = 40


def serve(job: str, address: str) -> None:
    tf.distribute.Server({job: [address]}, job, 0, "grpc").join()


def main() -> None:
    tf.get_logger().setLevel("ERROR")
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["tensorflow"])
    spec = {
        job: [f"localhost:{portpicker.pick_unused_port()}"] for job in ("worker", "ps", "chief")
    }

    def start(job: str) -> psutil.Process:
        process = forks.Process(target=serve, args=(job, spec[job][0]), daemon=True)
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
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(spec), job_name="chief")
    with tf.device("/job:ps"):
        variable = tf.Variable(0)

    def usage() -> np.ndarray:
        return np.array([(p.memory_info().rss / 1000, p.num_threads()) for p in tasks.values()])

    def run_and_drop(count: int) -> np.ndarray:
        for _ in range(count):
            with tf.device("/job:worker/task:0"):
                tf.function(lambda: variable + 1, autograph=False)().numpy()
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
    for event, repeat in {"A dropped function": run_and_drop, "A restart": restart}.items():
        before = repeat(COUNT // 4)
        for name, (size, threads) in zip(tasks, (repeat(COUNT) - before) / COUNT, strict=True):
            print(f"{event} leaves {size:.0f} kB and {threads:.0f} threads in the {name}.")


if __name__ == "__main__":
    main()
