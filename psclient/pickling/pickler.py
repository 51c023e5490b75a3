"""A pickler whose functions work with AutoGraph, and show their lines in tracebacks.

cloudpickle sends a function's code and the globals that this code uses. AutoGraph also needs the
function's source, and enough of its module to run its `def` statement again.
"""

from __future__ import annotations
import __future__

import ast
import functools
import io
import marshal
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from psclient.pickling import sources
from psclient.pickling.sources import Source


def dumps(value: Any) -> bytes:
    """Pickles `value` as cloudpickle does, and adds the source of the functions in it."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """A pickler that adds the source of each function, and drops the traces of a `tf.function`."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return _load_code, (marshal.dumps(value), sources.source_of(value))
        if type(value).__module__.startswith("tensorflow."):
            from psclient.tfcompat.tracing.functions import untraced_copy

            if copy := untraced_copy(value):  # graphs cannot be pickled
                return copy.__reduce_ex__(self.proto)
        reduced = super().reducer_override(value)
        if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
            make, arguments, state, _, _, set_state = reduced
            state = set_state, state, _globals_for_definition(value)
            return make, arguments, state, None, None, _fill_function
        return reduced


def _globals_for_definition(function: Any) -> dict[str, Any]:
    """Returns the globals that a function's `def` statement needs for its annotations."""
    code, namespace = function.__code__, function.__globals__
    if code.co_flags & __future__.annotations.compiler_flag:
        return {"annotations": __future__.annotations}  # AutoGraph looks for this global
    source = sources.source_of(code) if function.__annotations__ else None
    names = _annotation_names(source).get(code.co_firstlineno, ()) if source else ()
    return {name: namespace[name] for name in names if name in namespace}


@functools.lru_cache(maxsize=16)
def _annotation_names(source: Source) -> dict[int, list[str]]:
    """Returns the names in the annotations of each function, by the function's first line."""
    names: dict[int, list[str]] = {}
    try:
        tree = ast.parse(source.text)
    except SyntaxError:  # a shell may keep what was typed, and not the Python that it became
        return names
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            arguments = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
            annotations = filter(None, [node.returns, *(each.annotation for each in arguments)])
            parts = [part for annotation in annotations for part in ast.walk(annotation)]
            first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            names[first_line] = [part.id for part in parts if isinstance(part, ast.Name)]
    return names


# The functions below run in the process that unpickles.


def _load_code(marshalled: bytes, source: Source | None) -> types.CodeType:
    code = marshal.loads(marshalled)
    return _in_file(code, sources.install(source)) if source else code


def _in_file(code: types.CodeType, name: str) -> types.CodeType:
    """Returns a copy of `code`, and of the functions within it, that has another file name."""
    constants = [
        _in_file(each, name) if isinstance(each, types.CodeType) else each
        for each in code.co_consts
    ]
    return code.replace(co_filename=name, co_consts=tuple(constants))


def _fill_function(function: Any, parts: tuple[Callable[..., None], Any, dict[str, Any]]) -> None:
    set_state, state, more_globals = parts
    namespace = function.__globals__
    for name, value in more_globals.items():
        namespace.setdefault(name, value)
    set_state(function, state)
    # AutoGraph fails on a lambda whose module has not been imported.
    if "__name__" in namespace:
        namespace["__name__"] = _module_or_stand_in(namespace["__name__"])
    if function.__name__ == "<lambda>":
        function.__module__ = _module_or_stand_in(function.__module__)


def _module_or_stand_in(name: str) -> str:
    """Returns `name` if that module has been imported, or else the name of an empty module."""
    if name not in sys.modules:
        name = f"{name}.<pickled>"  # the real one can still be imported
        sys.modules.setdefault(name, types.ModuleType(name))
    return name
