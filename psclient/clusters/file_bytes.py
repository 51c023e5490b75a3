"""The worker's side of reading bytes from the middle of a file, which no op of TensorFlow does."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from psclient.tfcompat.data import py_funcs

TOKEN = "psclient-file-bytes-1"  # the number changes whenever the arguments do


def enable() -> None:
    """Lets graphs that run in this process call `_read` through a `PyFunc` op with `TOKEN`."""
    py_funcs.register(TOKEN, _read)


def _read(path: bytes, offset: int, length: int) -> list[np.ndarray]:
    """Returns `length` bytes from `offset` on. With a length of 0 it opens nothing."""
    data = b""
    if length:
        with tf.io.gfile.GFile(path, "rb") as file:
            file.seek(int(offset))
            data = file.read(int(length))
    if len(data) < length:
        raise ValueError("The file has become shorter while it was being read.")
    return [np.array(data, object)]  # outside a list, TensorFlow would never free the bytes
