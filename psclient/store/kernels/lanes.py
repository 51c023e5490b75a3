"""Vectors of `LANES` floats, which a kernel computes with as it does with numbers.

A row is too short for the loops that LLVM vectorises by itself. It turns these into whatever
instructions the processor has. No operation is fused with another, so all round alike.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from psclient.store.kernels.native import operation

LANES = 16

_WORD = ir.IntType(32)
_POSITIONS = ir.Constant(ir.VectorType(_WORD, LANES), [*range(LANES)])
_ARITHMETIC = {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}


class _Lanes(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Lanes({element})")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


def _repeated(builder: Any, number: Any) -> Any:
    blank = ir.Constant(ir.VectorType(number.type, LANES), None)
    first = builder.insert_element(blank, number, _WORD(0))
    return builder.shuffle_vector(first, blank, ir.Constant(_POSITIONS.type, None))


def _as_lanes(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Returns the operands as vectors. A number is in each lane of its own."""
    element = signature.return_type.element
    return [
        value
        if isinstance(kind, _Lanes)
        else _repeated(builder, context.cast(builder, value, kind, element))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _call(builder: Any, name: str, vector: Any, result: Any, *values: Any) -> Any:
    """Calls one of LLVM's own functions, whose `name` has a place for the type `vector`."""
    suffix = f"v{LANES}{vector.element.intrinsic_name}"
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, name.format(suffix))
    return builder.call(function, values)


def _place(builder: Any, vector: Any, pointer: Any, first: Any, count: Any) -> tuple[Any, Any, Any]:
    """Returns where a vector lies, whether it ends within `count`, and which of its lanes do."""
    left = builder.sub(count, first)
    address = builder.bitcast(builder.gep(pointer, [first]), vector.as_pointer())
    mask = builder.icmp_signed("<", _POSITIONS, _repeated(builder, builder.trunc(left, _WORD)))
    return address, builder.icmp_signed(">=", left, left.type(LANES)), mask


def _load(context: Any, builder: Any, signature: Any, *where: Any) -> Any:
    vector = context.get_value_type(signature.return_type)
    address, is_whole, mask = _place(builder, vector, *where)
    result = cgutils.alloca_once(builder, vector)
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(address, align=1), result)
        with part:
            operands = address, _WORD(1), mask, ir.Constant(vector, None)
            found = _call(builder, "llvm.masked.load.{}.p0", vector, vector, *operands)
            builder.store(found, result)
    return builder.load(result)


def _store(context: Any, builder: Any, signature: Any, *arguments: Any) -> None:
    *where, value = arguments
    address, is_whole, mask = _place(builder, value.type, *where)
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            builder.store(value, address, align=1)
        with part:
            operands = value, address, _WORD(1), mask
            _call(builder, "llvm.masked.store.{}.p0", value.type, ir.VoidType(), *operands)


def _root(context: Any, builder: Any, signature: Any, value: Any) -> Any:
    return _call(builder, "llvm.sqrt.{}", value.type, value.type, value)


def _greater(context: Any, builder: Any, signature: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", second, first), second, first)


def _zero_below(context: Any, builder: Any, signature: Any, *values: Any) -> Any:
    value, least = _as_lanes(context, builder, signature, values)
    size = _call(builder, "llvm.fabs.{}", value.type, value.type, value)
    is_small = builder.fcmp_ordered("<", size, least)
    return builder.select(is_small, ir.Constant(value.type, None), value)


def _type_of_result(first: Any, second: Any) -> Any:
    return next((each for each in (first, second) if isinstance(each, _Lanes)), None)


def _compute(instruction: str, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return getattr(builder, instruction)(*_as_lanes(context, builder, signature, values))


for _function, _instruction in _ARITHMETIC.items():
    type_callable(_function)(lambda context: _type_of_result)
    for _pair in (_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes):
        lower_builtin(_function, *_pair)(functools.partial(_compute, _instruction))

load = operation(lambda pointer, *_: _Lanes(pointer.dtype), _load, 3)
"""`load(pointer, first, count)` has the values from `first` on, and zeros from `count` on."""
store = operation(lambda *_: types.none, _store, 4)
"""`store(pointer, first, count, lanes)` writes from `first` on, and nothing from `count` on."""
root = operation(lambda lanes: lanes, _root, 1)
greater = operation(lambda lanes, _: lanes, _greater, 2)
zero_below = operation(lambda lanes, _: lanes, _zero_below, 2)
"""`zero_below(lanes, least)` has a zero for each value whose size is less."""
