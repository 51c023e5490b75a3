"""The rules for the checkpoints of the chief of `run`."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from psclient import paths
from psclient.checkpoints import storage
from psclient.checkpoints.directory import JobStorage


class ChiefStorage(JobStorage):
    """Keeps checkpoints out of a directory that ends with the attempt, and for the evaluator.

    Make it before the user's code can change the working directory.

    Args:
        home: The caller's working directory, or `None` if the tasks are on other machines.
        watched: The directory that an evaluator watches, if there is one.
        evaluated: The checkpoints that it has done. Another thread adds to this.
        report_held: Is told which checkpoints are kept only until the evaluator has done them.
    """

    def __init__(
        self,
        home: str | None,
        watched: str | None,
        evaluated: set[str],
        report_held: Callable[[list[str]], object],
    ) -> None:
        self._home = home
        self._scratch = None if os.getcwd() == home else Path.cwd()
        self._watched = watched and storage.locate(watched)
        self._evaluated = evaluated
        self._report_held = report_held

    def locate(self, path: str | os.PathLike[str], *, to_save: bool) -> str:
        found = super().locate(path, to_save=to_save)
        given = os.path.expanduser(path)
        if not self._scratch or paths.is_url(found):
            return found
        starts_here = not os.path.isabs(given) and Path.cwd().is_relative_to(self._scratch)
        if not starts_here and not Path(found).is_relative_to(self._scratch):
            return found
        if not self._home:
            if to_save:
                raise ValueError(
                    f"Cannot keep checkpoints in {os.fspath(path)!r}, because the chief's working "
                    "directory lasts only as long as this attempt. Give an absolute path on "
                    "storage that all machines share."
                )
            return found
        real = Path(os.path.realpath(found))
        if Path(found).is_relative_to(self._scratch) and not real.is_relative_to(self._scratch):
            return str(real)  # it is among the shipped files, which are links
        if not to_save and (any(real.glob("*.index")) or os.path.exists(f"{real}.index")):
            return found  # the program has put a checkpoint there itself
        return os.path.normpath(os.path.join(self._home, os.path.relpath(found, self._scratch)))

    def deletable(self, surplus: list[str]) -> list[str]:
        watched = self._watched
        if not (watched and surplus and _same(os.path.dirname(surplus[0]), watched)):
            return surplus
        as_watched = {path: os.path.join(watched, os.path.basename(path)) for path in surplus}
        held = {path: name for path, name in as_watched.items() if name not in self._evaluated}
        self._report_held(list(held.values()))
        return [path for path in surplus if path not in held]


def _same(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
