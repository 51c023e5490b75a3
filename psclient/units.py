"""Checking plain arguments: counts, seconds, sizes, resources and environment variables."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*", re.IGNORECASE)


def is_number(value: object, kind: type = numbers.Real) -> bool:
    """Returns whether `value` is a number of the given kind. A bool or a NaN is not."""
    return isinstance(value, kind) and not isinstance(value, bool) and not math.isnan(value)  # type: ignore[arg-type]


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Returns `value` if it is a whole number of at least `least`. The error mentions `name`."""
    if not is_number(value, numbers.Integral) or value < least:
        bound = "above 0" if least == 1 else f"of at least {least}"
        raise ValueError(f"{name} must be a whole number {bound}, not {value!r}.")
    return int(value)


def check_seconds(name: str, value: Any) -> float:
    """Returns `value` if it is a number above 0. The error mentions `name`."""
    if not is_number(value) or value <= 0:
        raise ValueError(f"{name} must be a number above 0, not {value!r}.")
    return value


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
    return round(size * unit)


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
        parsed[name.lower()] = amount
    return parsed


def check_env(env: Any) -> dict[str, str]:
    """Checks a dict of environment variables, and returns it with each value as a string."""
    if not isinstance(env or {}, Mapping):
        raise ValueError(f"env must be a dict of environment variables, not {env!r}.")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not name or "=" in name or value is None:
            raise ValueError(f"env cannot set {name!r} to {value!r}.")
    return {name: str(value) for name, value in (env or {}).items()}
