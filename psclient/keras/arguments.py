"""Checks the plain arguments of a trainer's methods, and turns their numbers into Python's own.

NumPy's small types would overflow in the arithmetic that Keras and the trainer do with them.
"""

from __future__ import annotations

import contextlib
import operator
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import keras
import numpy as np

from psclient.units import check_count, is_number

_LARGEST_BATCH = 2**31 - 1  # Keras puts the batch size in a shape of 32-bit numbers


def check_epoch(name: str, value: Any) -> int:
    """Returns the number of an epoch, which may be a whole float or a scalar array or tensor."""
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)
    with contextlib.suppress(TypeError):
        value = operator.index(value)
    return check_count(name, value, least=0)


def check_epochs(epochs: Any) -> int:
    """Returns the epoch to stop after, within the limit of `keras.config.set_max_epochs`."""
    epochs, most = check_epoch("epochs", epochs), keras.config.max_epochs()
    if most and most < epochs:
        warnings.warn(f"keras.config.max_epochs() limits epochs to {most}.", stacklevel=3)
        return int(most)
    return epochs


def check_batch_size(name: str, size: Any) -> int | None:
    """Returns a batch size, or `None` for the default."""
    return None if size is None else min(check_count(name, size), _LARGEST_BATCH)


def check_steps(name: str, steps: Any) -> int | None:
    """Returns the most batches in an epoch, or `None` for all of them.

    It is within the limit of `keras.config.set_max_steps_per_epoch`.
    """
    if steps is not None:
        steps = min(check_count(name, steps), sys.maxsize)  # itertools takes no larger count
    most = keras.config.max_steps_per_epoch()
    if most and (steps is None or most < steps):
        warnings.warn(f"keras.config.max_steps_per_epoch() limits {name} to {most}.", stacklevel=4)
        return int(most)
    return steps


def check_keep(keep: Any) -> tuple[str, ...]:
    """Returns the names of the columns to keep, each once. A string is one name."""
    names = [*keep] if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"keep must be a column's name or a list of names, not {keep!r}.")
    return tuple(dict.fromkeys(map(str, names)))


def check_validation_split(share: Any) -> float:
    """Returns the share of the rows to validate on."""
    number = share.numpy() if hasattr(share, "numpy") else share
    number = number[()] if isinstance(number, np.ndarray) else number
    if not is_number(number) or not 0 <= number < 1:
        raise ValueError(f"validation_split must be a number from 0 to below 1, not {share!r}.")
    # Through its digits, so that np.float32(0.2) of 100 rows is 20 of them and not 21.
    return float(str(number) if isinstance(number, np.floating) else number)


def check_validation_freq(freq: Any) -> Callable[[int], bool]:
    """Returns a function that says whether to validate after an epoch, counting from 1."""
    if isinstance(freq, range):
        return freq.__contains__
    if isinstance(freq, Collection) and not isinstance(freq, str) and getattr(freq, "ndim", True):
        return {check_epoch("Each epoch in validation_freq", epoch) for epoch in freq}.__contains__
    every = check_count("validation_freq", freq)
    return lambda epoch: epoch % every == 0
