"""The whole loop of the click model: files arrive, `fit` follows them, and a server stays fresh.

The server is `model_server.py`, in a process that has no psclient. It is asked about the same
held-out clicks after each file, and its answers improve although it loads the model only once.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras

import clicks
import psclient


def train(client: psclient.Client, model: keras.Model, root: Path, hours: int) -> None:
    """Each epoch waits for new files, and the publisher writes what they have changed."""
    data = clicks.read([str(root / "arrived")], clicks.table_rows(), dynamic=True, follow=True)
    publisher = psclient.keras.Publisher(model, root / "models")
    psclient.keras.Trainer(model, client).fit(data, epochs=hours, verbose=0, callbacks=[publisher])


def deliver(files: Sequence[str], held_out: Any, root: Path, training: Future[None]) -> None:
    """Plays the rest of the world, which delivers each file and then asks the server."""
    inputs, labels = held_out
    arrays = {name: column.numpy() for name, column in inputs.items()}
    request = json.dumps(
        {name: array.tolist() for name, array in arrays.items()}, default=bytes.decode
    )
    command = [sys.executable, str(Path(__file__).with_name("model_server.py")), f"{root}/models"]
    server: Any = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
    with server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        answer = {"version": 0, "change": 0}
        for file in files:
            os.rename(file, root / "arrived" / Path(file).name)
            before = answer["version"], answer["change"]
            while (answer["version"], answer["change"]) == before:
                time.sleep(0.2)
                if training.done():
                    training.result()  # which raises if it has failed
                if any(root.glob("models/[0-9]*")):
                    print(request, file=server.stdin, flush=True)
                    answer = json.loads(server.stdout.readline())
            auc = keras.metrics.AUC()(labels, answer["output_0"])
            print(f"Version {answer['version']}, change {answer['change']}: AUC {auc:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=4, help="how many files arrive")
    parser.add_argument("--examples", type=int, default=30_000, help="in each file")
    options = parser.parse_args()
    if options.hours < 1 or options.examples < 100:
        parser.error("--hours must be at least 1, and --examples at least 100")

    with tempfile.TemporaryDirectory() as folder:
        (root := Path(folder)).joinpath("arrived").mkdir()
        count, rows = options.hours + 1, clicks.table_rows()
        *files, last = clicks.generate(folder, options.examples * count, count)
        with (
            psclient.LocalCluster(workers=2, ps=2) as cluster,
            psclient.Client(cluster) as client,
        ):
            with client.strategy.scope():
                optimizer = keras.optimizers.Adagrad(**clicks.ADAGRAD)
                model = clicks.click_model(rows, "narrow", optimizer, raw_ids="string")
            held_out = next(iter(clicks.read([last], rows, dynamic=True)))
            training = ThreadPoolExecutor(1).submit(train, client, model, root, options.hours)
            deliver(files, held_out, root, training)
            training.result()


if __name__ == "__main__":
    main()
