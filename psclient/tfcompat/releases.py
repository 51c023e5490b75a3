"""The releases of TensorFlow and Keras that psclient is tested with, and the check for others.

pip keeps to the same ranges, which are in `setup.cfg`. But pip is not asked about `tensorflow-cpu`,
a build of one's own, or an upgrade that is made later.
"""

from __future__ import annotations

import re
import sys
import warnings
from typing import NamedTuple

import tensorflow as tf


class TestedReleases(NamedTuple):
    """The minor releases of one library from `oldest` to `newest`, with all their patches."""

    library: str
    oldest: str
    newest: str

    def check(self, version: str) -> None:
        """Raises `ImportError` if `version` is older than these, and warns if it is newer."""
        tested = f"{self.library} {self.oldest} to {self.newest}"
        if _minor_release(version) < _minor_release(self.oldest):
            raise ImportError(
                f"psclient needs {tested}, but this is {self.library} {version}. "
                f"Upgrade {self.library}, for the client and for every server."
            )
        if _minor_release(version) > _minor_release(self.newest):
            warnings.warn(
                f"psclient has not been tested with {self.library} {version}, only with {tested}. "
                f"It relies on private parts of {self.library}, so it may fail. If it does, "
                f"upgrade psclient or install {self.library} {self.newest}.",
                RuntimeWarning,
                stacklevel=2,
            )


TENSORFLOW = TestedReleases("TensorFlow", "2.19", "2.22")
KERAS = TestedReleases("Keras", "3.12", "3.16")


def check_installed() -> None:
    """Checks the TensorFlow of this process, and its Keras 3 unless it uses only tf-keras."""
    TENSORFLOW.check(tf.__version__)
    if keras := sys.modules.get("keras"):
        KERAS.check(keras.__version__)


def _minor_release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
