"""Finding the source of a function in one process, and making it readable in another.

AutoGraph and tracebacks both read source through `linecache`, by the name of a function's file. On
a task that file may be missing or different, and a notebook's cell never was a file. AutoGraph
runs whatever text it finds, so wrong source is worse than none.

Importing this module reads the main script, which its author may edit while it runs.
"""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import os
import sys
import tokenize
import types
import warnings
import zlib
from collections.abc import Iterator
from typing import NamedTuple


class Source(NamedTuple):
    """The text of one file or notebook cell, as it was when a function was compiled from it.

    Attributes:
        path: The name of the file, as the function's code has it.
        compressed: The text, which is empty if it has been lost.
        is_module: Whether another process may import the file, which is not so for a script.
    """

    path: str
    compressed: bytes
    is_module: bool

    @property
    def text(self) -> str:
        return zlib.decompress(self.compressed).decode()


def _read(path: str) -> str:
    """Returns the text that is in a Python file now, or "" if it cannot be read."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if os.path.isfile(path):  # a script can also come from a pipe
            with tokenize.open(path) as file:
                return file.read()
    return ""


_MAIN_PATH = getattr(sys.modules.get("__main__"), "__file__", None) or ""
_MAIN_TEXT = _read(_MAIN_PATH)
_found: dict[Source, Source] = {}  # one object for each, so that a pickle holds it only once
_installed: dict[str, Source] = {}  # by the name that each has in `linecache`


def source_of(code: types.CodeType) -> Source | None:
    """Returns the source of `code`, or `None` if it never had any, as with `exec`."""
    return _installed.get(code.co_filename) or _find(code, code.co_filename)


def install(source: Source) -> str:
    """Puts `source` in `linecache`, and returns the file name under which it is found there.

    That is its own path, unless other code in this process may need other text under that name.
    """
    if source in _found:  # it comes from this process
        return source.path
    name, text = source.path, source.text
    is_other_module = source.is_module and _read(name) not in ("", text)
    if is_other_module or _installed.setdefault(name, source) != source:
        name = f"{name} (version {zlib.crc32(source.compressed):08x})"
        _installed[name] = source
    # An entry that has no time is never compared with the file.
    linecache.cache[name] = len(text), None, io.StringIO(text).readlines(), name
    return name


@functools.lru_cache(maxsize=1024)
def _find(code: types.CodeType, path: str) -> Source | None:
    """Looks for the source of `code`. `path` is an argument because equal code can differ in it."""
    namespaces = (getattr(module, "__dict__", {}) for module in sys.modules.copy().values())
    namespace = next((each for each in namespaces if each.get("__file__") == path), {})
    cached = "".join(linecache.getlines(path, namespace))
    if not cached and path.startswith("<"):
        return None
    texts = _MAIN_TEXT if path == _MAIN_PATH else "", _read(path), cached
    text = next((text for text in texts if code in _compiled(text)), "")
    # IPython and pytest compile in their own ways, so code can differ although nobody has edited.
    if not text and cached and not _may_have_changed(path):
        text = cached
    if not text:
        warnings.warn(
            f"{path} has been changed or removed since {code.co_name} was loaded from it. That "
            "function is sent without its source, so AutoGraph cannot convert it.",
            stacklevel=1,
        )
    is_module = namespace.get("__name__", "__main__") != "__main__"
    source = Source(path, zlib.compress(text.encode(errors="replace")), is_module)
    return _found.setdefault(source, source)


def _may_have_changed(path: str) -> bool:
    """Returns whether the text in `linecache` may be newer than what this process has loaded."""
    import psutil

    _, modified_at, *_ = linecache.cache[path]  # type: ignore[misc]
    return modified_at is not None and modified_at > psutil.Process().create_time()


@functools.lru_cache(maxsize=16)
def _compiled(text: str) -> list[types.CodeType]:
    """Returns the code of every function in `text`."""
    try:
        return list(_nested(compile(text, "<source>", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _nested(constant)
