"""The engine that runs tasks on this machine."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from psclient.clusters.engines.base import Engine, Setup
from psclient.clusters.process.fork_client import Nursery
from psclient.clusters.process.messages import Order, Report


class LocalEngine(Engine):
    """One nursery for all tasks. Its `environment` is the path of a Python interpreter."""

    def __init__(self, setup: Setup, deliver: Callable[[Report], None]) -> None:
        super().__init__(setup, deliver)
        if sys.platform != "linux":
            raise RuntimeError("Local tasks need Linux to keep their servers off the network.")
        python = setup.environment or sys.executable
        if not isinstance(python, str | os.PathLike) or not (found := shutil.which(python)):
            raise ValueError(f"Locally, environment must be a Python interpreter, not {python!r}.")
        self._python = os.path.abspath(found)
        self._nursery: Nursery | None = None
        self._directory: Path | None = None

    def open(self) -> None:
        luggage, cwd = self.setup.luggage, None
        path = [] if self.setup.environment else [os.path.abspath(entry) for entry in sys.path]
        if self.setup.environment or len(luggage.paths) > 1:
            self._directory = Path(tempfile.mkdtemp(prefix="psclient-"))
            luggage.link_into(self._directory)
            path.insert(0, str(self._directory))
            if any(Path(name).absolute() != source for name, source in luggage.files.items()):
                cwd = path[0]
        self._nursery = Nursery(
            self.deliver, "127.0.0.1", self.setup.preload, self.setup.env, path, cwd, self._python
        )

    def launch(self, ticket: int, order: Order) -> None:
        self._send("launch", ticket, order)

    def tell(self, ticket: int, message: Any) -> None:
        self._send("tell", ticket, message)

    def release(self, ticket: int) -> None:
        self._send("release", ticket)

    def close(self, error: BaseException | None) -> None:
        if self._nursery:
            self._nursery.close()
        if directory := self._directory:
            shutil.rmtree(directory / "__pycache__", ignore_errors=True)
            if any(not path.is_symlink() and path.is_file() for path in directory.rglob("*")):
                print(f"The tasks have left files in {directory}.", file=sys.stderr)
            else:
                shutil.rmtree(directory)

    def _send(self, *command: Any) -> None:
        assert self._nursery
        self._nursery.send(*command)
