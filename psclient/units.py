"""Checking plain arguments: counts, seconds, sizes, resources and environment variables."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*", re.IGNORECASE)
_LONGEST_WAIT_SECONDS = 10**9  # over 30 years; Python's own waits overflow not far above this
_LARGEST_SIZE = 2**31 - 1


def is_number(value: object, kind: type = numbers.Real) -> bool:
    """Returns whether `value` is a number of the given kind. A bool or a NaN is not."""
    return isinstance(value, kind) and not isinstance(value, bool) and value == value


def check_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Returns a whole number from `least` to `most` as an `int`. The error mentions `name`."""
    if not is_number(value, numbers.Integral) or value < least:
        bound = "above 0" if least == 1 else f"of at least {least}"
        raise ValueError(f"{name} must be a whole number {bound}, not {value!r}.")
    if (count := int(value)) > most:
        raise ValueError(f"{name} must be at most {most:,}, not {count:,}.")
    return count


def check_size(name: str, value: Any) -> int:
    """Returns a number of records as an `int`, if it is above 0 and TensorFlow can count to it."""
    return check_count(name, value, most=_LARGEST_SIZE)


def check_seconds(name: str, value: Any) -> float:
    """Returns `to_seconds(value)` if `value` is a number above 0. The error mentions `name`."""
    if not is_number(value) or value <= 0:
        raise ValueError(f"{name} must be a number above 0, not {value!r}.")
    return to_seconds(name, value)


def to_seconds(name: str, value: Any) -> float:
    """Returns a number of seconds as a Python one, or infinity if it is too long to wait for."""
    seconds = to_python(value.numpy() if hasattr(value, "numpy") else value)
    if not isinstance(seconds, int | float) or seconds != seconds:
        raise ValueError(f"{name} must be a number of seconds, not {value!r}.")
    return math.inf if seconds > _LONGEST_WAIT_SECONDS else seconds


def to_python(number: Any) -> Any:
    """Returns a NumPy number as a Python one, whose arithmetic cannot overflow."""
    return number.item() if hasattr(number, "item") else number


def parse_bytes(name: str, size: Any, unit: int = 1) -> int:
    """Returns a size such as "16 GiB" or "500MB" in bytes. A number is multiplied by `unit`."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = " kmgt".index(prefix.lower()) if prefix else 0
        return round(float(number) * (1024 if binary else 1000) ** power)
    if not is_number(size) or not 0 <= size < math.inf:
        raise ValueError(
            f"{name} must be a number of {'bytes' if unit == 1 else 'MiB'}, or a size such as "
            f'"16 GiB", not {size!r}.'
        )
    return round(to_python(size) * unit)


def parse_resources(resources: Any) -> dict[str, float]:
    """Checks a dict of resources, and returns it with lower-case names and memory in bytes."""
    if resources is None:
        return {}
    if not isinstance(resources, Mapping) or not all(isinstance(n, str) for n in resources):
        raise ValueError(f'resources must be a dict such as {{"gpu": 1}}, not {resources!r}.')
    parsed = {}
    for name, amount in resources.items():
        if name.lower() == "memory":
            amount = parse_bytes("memory", amount)
        if not is_number(amount) or amount < 0:
            raise ValueError(f"The resource {name!r} needs a number of at least 0, not {amount!r}.")
        parsed[name.lower()] = to_python(amount)
    return parsed


def check_env(env: Any) -> dict[str, str]:
    """Checks a dict of environment variables, and returns it with each value as a string."""
    if not isinstance(env or {}, Mapping):
        raise ValueError(f"env must be a dict of environment variables, not {env!r}.")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not name or "=" in name or value is None:
            raise ValueError(f"env cannot set {name!r} to {value!r}.")
    return {name: str(value) for name, value in (env or {}).items()}
