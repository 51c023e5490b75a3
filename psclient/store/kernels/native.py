"""How kernels are compiled, and the machine operations that Numba has no words for."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from psclient.store import frames, records
from psclient.store.memory import ALIGNMENT

AHEAD = 24
"""How many rows early a loop asks for a row to be brought into the cache."""

_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract"},
    "no_cfunc_wrapper": True,
}
_STORE = Path(__file__).parents[1]
_SOURCES = [_STORE / f"{name}.py" for name in ("frames", "memory", "records", "specs")]
_SOURCES += sorted(_STORE.glob("kernels/*.py"))
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))
_BYTE_POINTER = ir.IntType(8).as_pointer()
_SHORT_ROW = 4 * ALIGNMENT  # within a longer one, the processor reads ahead by itself


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles a function for Python to call, and keeps the code for later processes if it can."""
    function.__qualname__ += f"_{_DIGEST:x}"  # Numba notices a change only in the function's file
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no folder can be written
        return numba.njit(**_OPTIONS)(function)


def inner(function: Callable[..., Any]) -> Any:
    """Compiles a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Does what `inner` does, for a function that is called for each row."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def pasted(function: Callable[..., Any]) -> Any:
    """Has a function's code put in each kernel that calls it, and not compiled by itself.

    Each compiled function optimises anew all that it calls, so this is for those above large ones.
    """
    return numba.njit(inline="always", **_OPTIONS)(function)


def operation(result: Callable[..., Any], emit: Callable[..., Any], count: int) -> Any:
    """Returns an operation of `count` arguments, whose type is `result(*types_of_arguments)`."""

    def typed(*arguments: Any) -> Any:
        signature = result(*arguments)(*map(types.unliteral, arguments))
        return signature, lambda context, builder, sig, values: emit(context, builder, sig, *values)

    forms = (
        lambda _, a: typed(a),
        lambda _, a, b: typed(a, b),
        lambda _, a, b, c: typed(a, b, c),
        lambda _, a, b, c, d: typed(a, b, c, d),
    )
    return intrinsic(forms[count - 1])


def _from_address(context: Any, builder: Any, signature: Any, address: Any, *_: Any) -> Any:
    return builder.inttoptr(address, context.get_value_type(signature.return_type))


def _view_as(kind: Any) -> Any:
    return operation(lambda _: kind, _from_address, 1)


def _convert(context: Any, builder: Any, signature: Any, value: Any, _: Any) -> Any:
    return context.cast(builder, value, *signature.args)


def _reinterpret(context: Any, builder: Any, signature: Any, value: Any) -> Any:
    return builder.bitcast(value, context.get_value_type(signature.return_type))


def _copy(context: Any, builder: Any, _: Any, target: Any, source: Any, size: Any) -> None:
    pointers = (builder.inttoptr(each, _BYTE_POINTER) for each in (target, source))
    cgutils.raw_memcpy(builder, *pointers, size, 1)


def _clear(context: Any, builder: Any, _: Any, target: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(target, _BYTE_POINTER), size, 0)


def _prefetch(context: Any, builder: Any, _: Any, address: Any) -> None:
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, _BYTE_POINTER), word(0), word(3), word(1)])


# Each of these gives what is at an address: a pointer that can be indexed, or a record.
int64s, int32s = _view_as(types.CPointer(types.int64)), _view_as(types.CPointer(types.int32))
uint32s, uint16s = _view_as(types.CPointer(types.uint32)), _view_as(types.CPointer(types.uint16))
float64s = _view_as(types.CPointer(types.float64))
table_at = _view_as(numba.from_dtype(records.TABLE))
column_at = _view_as(numba.from_dtype(records.COLUMN))
snapshot_at = _view_as(numba.from_dtype(records.SNAPSHOT))
head_at = _view_as(numba.from_dtype(frames.HEAD))
floats = operation(lambda _, like: types.CPointer(like), _from_address, 2)
"""`floats(address, like)` points at numbers of the type of `like`."""
as_type = operation(lambda _, like: like, _convert, 2)
"""`as_type(number, like)` converts. Numba would make a float32 sum with a constant a float64."""
bits_of = operation(lambda _: types.uint32, _reinterpret, 1)
from_bits = operation(lambda _: types.float32, _reinterpret, 1)
copy = operation(lambda *_: types.none, _copy, 3)
"""`copy(target, source, size)` copies bytes."""
clear = operation(lambda *_: types.none, _clear, 2)
"""`clear(target, size)` writes zeros."""
prefetch = operation(lambda _: types.none, _prefetch, 1)
lock = types.ExternalFunction("pthread_mutex_lock", types.int32(types.int64))
unlock = types.ExternalFunction("pthread_mutex_unlock", types.int32(types.int64))


lay_out = inner(frames.lay_out)


@inlined
def copy_row(target: int, source: int, size: int) -> None:
    """Does what `copy` does, with no call if it is a few cache lines."""
    if size % ALIGNMENT or size > _SHORT_ROW:
        copy(target, source, size)
    else:
        for done in range(0, size, ALIGNMENT):
            copy(target + done, source + done, ALIGNMENT)


@inlined
def prefetch_row(address: int, size: int) -> None:
    """Asks for a row to be brought into the cache. The address need not be valid."""
    prefetch(address)
    for done in range(ALIGNMENT, min(size + address % ALIGNMENT, _SHORT_ROW), ALIGNMENT):
        prefetch(address + done)


@inner
def size_of(like: Any) -> int:
    """Returns the bytes of a float32 or a float64."""
    return 8 if as_type(1 + 2.0**-30, like) != 1 else 4


@inner
def mix(number: int) -> Any:
    """Returns a uint64 of which each bit depends on all the bits of `number`, as SplitMix does."""
    bits = np.uint64(number) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
