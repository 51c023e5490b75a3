"""Where Keras 3 keeps a model's state. Keras is not imported for a program that has not done so.

Covered by `tests/tfcompat/test_keras_state.py`.
"""

from __future__ import annotations

import sys
from typing import Any


def is_keras(thing: Any, kind: str) -> bool:
    """Returns whether `thing` is of the Keras 3 class `kind`, such as "Variable"."""
    return "keras" in sys.modules and isinstance(thing, getattr(sys.modules["keras"], kind))


def slots_of(optimizer: Any) -> list[tuple[Any, Any]]:
    """Returns a pair of a trained variable and its slot, for each slot of a Keras 3 optimizer.

    An optimizer keeps each kind of slot in a list that is in the order of the variables it trains.
    """
    trained = optimizer._trainable_variables
    return [
        (variable, slot)
        for name, slots in vars(optimizer).items()
        if name not in ("_variables", "_trainable_variables")
        if isinstance(slots, list) and len(slots) == len(trained)
        for variable, slot in zip(trained, slots, strict=True)
        if is_keras(slot, "Variable")
    ]


def storage_of(variable: Any) -> Any:
    """Returns the TensorFlow variable inside a Keras 3 one, and anything else as it is."""
    return variable._value if is_keras(variable, "Variable") else variable
