"""`OutputFolder`: Parquet files that other tasks write, and that are shown once all are whole."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Iterable

from psclient.checkpoints import storage

MARK = "_SUCCESS"
"""The empty file that says that a folder is whole, as in Hadoop and Spark."""

_UNFINISHED = "_unfinished"  # Parquet's readers pass over a name that starts with an underscore
_PART = re.compile(r"part-\d{5,}\.parquet")


class OutputFolder(contextlib.ExitStack):
    """A folder on a disk or in an object store while it is filled, within a `with` block.

    Each try at a file has a name of its own in `scratch`, and `commit` takes only the tries that
    count. So a task that was given up, and writes late, adds nothing. Making it clears what an
    interrupted run has left.

    Attributes:
        path: The folder, with no password or options.
        scratch: Where the files are written. `storage.address_of` gives what opens one.

    Raises:
        FileExistsError: The folder has files of a run that finished, or of anything else.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__()
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"folder must be a path, not {folder!r}.")
        self.path = path = storage.locate(folder)
        if (status := storage.status_of(path)) and not status.is_folder:
            raise FileExistsError(f"{path} is a file. Name a folder that is new or empty.")
        names, unfinished = storage.names_in(path), f"{path}/{_UNFINISHED}"
        shown = [name for name in names if name != _UNFINISHED and not name.startswith(".")]
        if shown and not (_UNFINISHED in names and all(map(_PART.fullmatch, shown))):
            raise FileExistsError(
                f"{path} already has {max(shown)}. Name a folder that is new or empty."
            )
        for name in shown:
            storage.delete(f"{path}/{name}")
        self.scratch = f"{unfinished}/{uuid.uuid4().hex}"
        storage.make_folder(self.scratch)
        self._is_partly_shown = False
        self.callback(self._tidy)

    def commit(self, files: Iterable[str]) -> None:
        """Shows some files of `scratch`, under names in the same order, and marks the folder."""
        self._is_partly_shown, files = True, [*files]
        digits = max(5, len(str(len(files))))
        for number, file in enumerate(files):
            storage.move(file, f"{self.path}/part-{number:0{digits}}.parquet")
        storage.write(f"{self.path}/{MARK}", b"")
        self._is_partly_shown = False

    def _tidy(self) -> None:
        if not self._is_partly_shown:  # the next run tells such files by the scratch folder
            with contextlib.suppress(*storage.ERRORS):  # a task that was given up may write there
                storage.delete_folder(f"{self.path}/{_UNFINISHED}")
