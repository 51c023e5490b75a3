"""`VersionFolder`: the folder that a model is published in, as TensorFlow Serving watches it.

`<version>/` is a SavedModel, and `changes/<version>/<number>/` is one of its changes. TensorFlow
Serving loads the highest number as soon as it sees it, and passes over other names. So each is
written under `changes/`, and renamed when it is whole.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from psclient import paths
from psclient.checkpoints.directory_lock import DirectoryLock

KEPT_VERSIONS = 2
"""A server may still be using the one before the newest."""

_REFUSAL = "Another Publisher is writing in {}: {}. Give each a folder of its own."


class VersionFolder:
    """The versions of one model. Only a `writing` block may change them."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"folder must be a path, not {folder!r}.")
        if paths.is_url(path := paths.absolute(folder)):
            raise ValueError(
                f"Publisher cannot write to {path.partition('://')[0]}://, where a server would "
                "see a version before it is whole. Name a folder on a disk that the servers mount."
            )
        self._path, self._changes = Path(path), Path(path, "changes")
        self._unfinished = self._changes / ".unfinished"
        self._changes.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[str]:
        """Keeps other publishers out, and gives a new folder in which to write."""
        self._changes.mkdir(parents=True, exist_ok=True)
        lock = DirectoryLock(str(self._changes), ".lock", _REFUSAL)
        try:
            shutil.rmtree(self._unfinished, ignore_errors=True)
            (scratch := self._unfinished / uuid.uuid4().hex).mkdir(parents=True)
            yield str(scratch)
        finally:
            shutil.rmtree(self._unfinished, ignore_errors=True)
            lock.release()

    def ends_with(self, version: int, changes: int) -> bool:
        """Returns whether that is the newest version, and has just so many changes."""
        is_newest = _numbers_in(self._path)[-1:] == [version]
        return is_newest and _numbers_in(self._changes / str(version)) == [*range(1, changes + 1)]

    def add_version(self, scratch: str) -> tuple[int, str]:
        """Shows a SavedModel, and deletes old ones. Returns its number and its path."""
        ours = _numbers_in(self._changes)  # a version with no folder there is somebody else's
        version = max([0, *ours, *_numbers_in(self._path)]) + 1
        (self._changes / str(version)).mkdir()
        os.rename(scratch, path := self._path / str(version))
        whole = [each for each in [*ours, version] if (self._path / str(each)).exists()]
        for old in {*ours} - {*whole[-KEPT_VERSIONS:]}:
            for folder in self._path / str(old), self._changes / str(old):
                with contextlib.suppress(FileNotFoundError):
                    folder.rename(self._unfinished / uuid.uuid4().hex)
        return version, str(path)

    def add_change(self, scratch: str, version: int, number: int) -> str:
        os.rename(scratch, path := self._changes / str(version) / str(number))
        return str(path)


def _numbers_in(folder: Path) -> list[int]:
    names = os.listdir(folder) if folder.is_dir() else ()
    return sorted(int(name) for name in names if name.isascii() and name.isdigit())
