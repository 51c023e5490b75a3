"""`JobStorage`: what a job around the client has to say about its checkpoints."""

from __future__ import annotations

import os

from psclient import paths


class JobStorage:
    """The rules for a client that is in no job. The chief of `run` has rules of its own."""

    def locate(self, path: str | os.PathLike[str], *, to_save: bool) -> str:
        """Returns the absolute path of a checkpoint or a directory that the user has named."""
        return paths.for_tensorflow(path)

    def deletable(self, surplus: list[str]) -> list[str]:
        """Returns which of one directory's old checkpoints nobody has yet to read."""
        return surplus
