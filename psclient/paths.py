"""Paths that users give, in the form in which other tasks can use them."""

from __future__ import annotations

import os
import re

URL = re.compile(r"(?s)(?P<scheme>.*?://)(?P<host>[^/]*)(?P<path>.*?)(?P<options>\?\w+=.*)?")

_ARROW_SCHEMES = "s3://", "gs://", "hdfs://", "viewfs://"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def is_url(path: str) -> bool:
    """Returns whether `path` names a file system, as "gs://bucket/name" does."""
    return "://" in path


def is_of_arrow(path: str) -> bool:
    """Returns whether pyarrow is to read and write the checkpoints at `path`."""
    return path.startswith(_ARROW_SCHEMES)


def for_checkpoints(path: str | os.PathLike[str]) -> str:
    """Returns `absolute(path)`, or raises `ValueError` if checkpoints cannot be kept there."""
    return text if is_of_arrow(text := absolute(path)) else for_tensorflow(text)


def absolute(path: str | os.PathLike[str]) -> str:
    """Returns a path that means the same on a task with another working directory."""
    text = os.fspath(path)
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def for_tensorflow(path: str | os.PathLike[str]) -> str:
    """Returns `absolute(path)`, or raises `ValueError` if TensorFlow lacks its file system."""
    text = absolute(path)
    if url := _SCHEME.match(text):
        import tensorflow as tf  # only here, because the caller of `run` does without it

        if url[1] not in (known := tf.io.gfile.get_registered_schemes()):
            others = ", ".join(f"{scheme}://" for scheme in sorted(known) if scheme)
            raise ValueError(
                f"This TensorFlow has no file system for {url[0]} paths. It has only local paths "
                f"and {others}. Mount that storage on every machine and give the local path, or "
                "copy the files. If you have a plugin for it, such as tensorflow-io, import that "
                "first, here and in each server."
            )
    return text


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Writes a file through `tf.io.gfile`, and raises the errors that `open` would."""
    import tensorflow as tf

    kinds = {
        tf.errors.NotFoundError: FileNotFoundError,
        tf.errors.PermissionDeniedError: PermissionError,
    }
    try:
        with tf.io.gfile.GFile(for_tensorflow(path), "w") as file:
            file.write(text)
    except tf.errors.OpError as error:
        raise kinds.get(type(error), OSError)(f"Cannot write {path}: {error.message}") from None
