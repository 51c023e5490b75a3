"""The interface between psclient and whatever starts its processes."""

from __future__ import annotations

import abc
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from psclient.clusters.process.messages import EntryPoint, ProcessEvent
from psclient.clusters.shipped_files import ShippedFiles
from psclient.clusters.task_spec import TaskSpec

START_TIMEOUT = 600.0
_ENGINES = {"local": "LocalEngine", "ray": "RayEngine", "yarn": "YarnEngine"}


class ClusterSetup(NamedTuple):
    """What all the processes of one cluster share.

    Attributes:
        env: Environment variables.
        environment: The Python environment, in the engine's own terms.
        preload: Modules to import once on each machine, before its tasks are forked.
    """

    tasks: Mapping[str, TaskSpec]
    shipped: ShippedFiles
    env: Mapping[str, str]
    environment: Any = None
    queue: str | None = None
    start_timeout: float = START_TIMEOUT
    preload: tuple[str, ...] = ("psclient.clusters.server",)


class Engine(abc.ABC):
    """Runs each order in a `Nursery` somewhere, and passes its reports to `deliver`.

    Making one checks its arguments and starts nothing. Methods are called from any thread.
    """

    reminder_seconds = 30.0
    """How often a start that is waiting logs what it waits for."""

    def __init__(self, setup: ClusterSetup, on_event: Callable[[ProcessEvent], None]) -> None:
        self.setup = setup
        self.on_event = on_event

    @abc.abstractmethod
    def open(self) -> None:
        """Gets ready to launch."""

    @abc.abstractmethod
    def launch(self, launch_id: int, entry_point: EntryPoint) -> None:
        """Asks for a process, and does not wait for it."""

    @abc.abstractmethod
    def send_message(self, launch_id: int, message: Any) -> None:
        """Sends a process a message, unless it has gone."""

    @abc.abstractmethod
    def release(self, launch_id: int) -> None:
        """Kills a process if it is still there, and gives back what it occupied."""

    @abc.abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Returns when nothing is left, even if `open` failed. `error` is why it is closing."""

    def explain(self, launch_id: int) -> str:
        """What the engine knows of a process that is missing."""
        return ""


def make_engine(
    name: str,
    setup: ClusterSetup,
    on_event: Callable[[ProcessEvent], None],
    options: Mapping[str, Any],
) -> Engine:
    key = str(name).lower()
    if key not in _ENGINES:
        raise ValueError(f'on must be "local", "ray" or "yarn", not {name!r}.')
    kind = getattr(importlib.import_module(f"psclient.clusters.engines.{key}"), _ENGINES[key])
    known = list(inspect.signature(kind).parameters)[2:]
    for option in options.keys() - known:
        raise TypeError(f"There is no option {option!r}. The {key} engine's own are {known}.")
    return kind(setup, on_event, **options)


def import_optional(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ImportError(f"This needs {package}: install psclient with [{extra}].") from error
