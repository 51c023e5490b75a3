"""Serves the model that a `Publisher` keeps in a folder, with TensorFlow alone.

Each line of the input is a request, as a JSON object with a list for each of the model's inputs.
Each line of the output has the version and the change that answered it, and the outputs.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf

POLL_SECONDS = 0.1


class FreshModel:
    """The newest version in a folder. Requests may go on while another thread calls `refresh`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._state: tuple[Any, int, int] = None, 0, 0  # the model, its version and its changes

    def refresh(self) -> bool:
        """Loads a newer version, applies new changes, and returns whether there is a model."""
        model, version, changes = self._state
        numbers = [int(path.name) for path in self._folder.glob("*") if path.name.isdigit()]
        if is_new := max(numbers, default=0) > version:
            version, changes = max(numbers), 0
            model = tf.saved_model.load(self._folder / str(version))
        while (change := self._folder / f"changes/{version}/{changes + 1}").exists():
            changes = int(model.apply_changes(str(change)))
            if not is_new:  # which is used only once it has caught up
                self._state = model, version, changes
        self._state = model, version, changes
        if is_new:
            gc.collect()  # TensorFlow frees a former version only then
        return model is not None

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        model, version, changes = self._state
        signature = model.signatures["serving_default"]
        specs = signature.structured_input_signature[1]
        found = signature(**{name: tf.constant(request[name], specs[name].dtype) for name in specs})
        outputs = {name: tensor.numpy().tolist() for name, tensor in found.items()}
        return {"version": version, "change": changes, **outputs}


def keep_fresh(model: FreshModel) -> None:
    while True:
        time.sleep(POLL_SECONDS)
        try:
            model.refresh()
        except (OSError, tf.errors.OpError) as error:  # the model that it has goes on serving
            print(f"The model could not be refreshed: {error}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="that of the Publisher")
    model = FreshModel(parser.parse_args().folder)
    while not model.refresh():
        time.sleep(POLL_SECONDS)
    threading.Thread(target=keep_fresh, args=[model], daemon=True).start()
    for line in filter(str.strip, sys.stdin):
        try:
            answer = model.answer(json.loads(line))
        except (KeyError, TypeError, ValueError, tf.errors.OpError) as error:
            answer = {"error": repr(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
