"""Prints the public surface of psclient as JSON: all that a user's program can depend on.

At each release, add its surface to those that test_released_surface.py holds the code to:

    python tools/released_surface.py > psclient/tests/samples/surface-VERSION.json

It describes whichever psclient Python imports, so PYTHONPATH can point it at another checkout.
Never change the file of an earlier release.

Each key names one thing, and its value has the facts about that thing. A parameter is
`[name, kind, default]`, where a null name may change and a null default means that it is required.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import dis
import http.client
import importlib
import inspect
import itertools
import json
import re
import runpy
import typing
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

import psclient
from psclient import cli

Entries = Iterator[tuple[str, dict[str, Any]]]

PACKAGE = Path(psclient.__file__).parent
MODULES = "", ".keras", ".errors", ".cli", ".core.queue", ".core.cancellation"
ONLY_MADE_BY_PSCLIENT = {"RemoteValue", "Checkpointer", "PerWorkerValues", "PerWorkerDataset"}
# Only the scheduler uses the other fields of a closure, and the names of its other parameters.
CLOSURE_FIELDS = {"work", "inputs", "size", "late_size", "priority", "placement", "timeout"}
PROTOCOLS = {"__await__", "__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}


def surface(client: psclient.Client) -> dict[str, dict[str, Any]]:
    """Returns the facts about each public thing. `client` serves the dashboard that is read."""
    entries = [*_python_names(), *_engine_options(), *_flags(cli._parser()), *_dashboard(client)]
    return dict(sorted(entries, key=lambda entry: entry[0]))


def _python_names() -> Entries:
    things = {"psclient.core.queue.Closure": importlib.import_module("psclient.core.queue").Closure}
    for suffix in MODULES:
        module = importlib.import_module(f"psclient{suffix}")
        own = [n for n, thing in vars(module).items() if _module_of(thing) == module.__name__]
        for name in getattr(module, "__all__", own):
            if not name.startswith("_"):
                things[f"{module.__name__}.{name}"] = getattr(module, name)
    returned = runpy.run_path(str(PACKAGE.parent / "tools/api_page.py"))["RETURNED"]
    for kind in (*returned, typing.get_type_hints(psclient.wait)["return"]):
        things[f"returned {kind.__name__}"] = kind
    if psclient.__version__:
        yield "psclient.__version__", {"is": "attribute"}
    for name, thing in things.items():
        yield from describe(name, thing)


def describe(name: str, thing: Any) -> Entries:
    """Yields the entry of a function, or those of a class and its members."""
    if not inspect.isclass(thing):
        yield name, {"is": "function", "parameters": _parameters(thing)}
        return
    ours = [kind for kind in thing.__mro__ if kind is thing or _is_ours(kind)]
    if issubclass(thing, BaseException):
        bases = [kind for kind in thing.__mro__[1:] if kind not in ours or _is_exported(kind)]
    else:
        bases = [base for kind in ours for base in kind.__bases__ if base not in ours]
    facts: dict[str, Any] = {
        "is": "class",
        "bases": sorted({kind.__name__ for kind in bases} - {"object"}),
    }
    if issubclass(thing, tuple):
        facts["parameters"] = _parameters(thing)
    elif thing.__name__ not in ONLY_MADE_BY_PSCLIENT and _is_ours(thing.__init__):
        facts["parameters"] = _parameters(thing.__init__)
    if thing.__name__ == "Closure":
        for parameter in facts["parameters"]:
            parameter[0] = parameter[0] if parameter[0] in CLOSURE_FIELDS else None
    yield name, facts
    for key in {key for kind in ours for key in _member_names(kind)}:
        member = getattr(thing, key, None)
        if key in PROTOCOLS:
            yield f"{name}.{key}", {"is": "method"}
        elif key.startswith("_"):
            continue
        elif inspect.isroutine(member):
            kind = "method" if inspect.isfunction(inspect.getattr_static(thing, key)) else "static"
            yield f"{name}.{key}", {"is": kind, "parameters": _parameters(member)}
        else:
            yield f"{name}.{key}", {"is": "attribute"}


def _member_names(kind: type) -> set[str]:
    """Returns what a class itself defines, with the attributes that its methods assign."""
    names = set(vars(kind))
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for function in filter(inspect.isfunction, vars(kind).values()):
        for load, store in itertools.pairwise(dis.get_instructions(function)):
            if store.opname == "STORE_ATTR" and _loads_self(load):
                names.add(store.argval)
    if kind.__name__ == "Closure":
        names -= set(kind.__slots__) - CLOSURE_FIELDS
    return names


def _loads_self(instruction: dis.Instruction) -> bool:
    loaded = instruction.argval  # from Python 3.13, one instruction may load two names
    return (loaded[-1] if isinstance(loaded, tuple) and loaded else loaded) == "self"


def _parameters(function: Any) -> list[list[Any]]:
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _default(p.default)]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def _default(value: Any) -> str:
    """Returns a text for a default value that is the same in every process."""
    if value is None or isinstance(value, bool | int | float | str | bytes | tuple | list | dict):
        return f"<{type(value).__name__}>" if hasattr(value, "_fields") else repr(value)
    if inspect.isclass(value):
        return value.__name__
    return "<function>" if callable(value) else f"<{type(value).__name__}>"


def _engine_options() -> Entries:
    """Yields the keywords that the clusters and `run` take through their `**options`."""
    for engine, cluster in ("ray", psclient.RayCluster), ("yarn", psclient.YarnCluster):
        own = _options_of(_class_named(f"{engine.title()}Engine"))
        for option, default in {**_options_of(cluster.__mro__[1]), **own}.items():
            yield f"option {cluster.__name__}({option}=)", {"default": default}
        for option, default in own.items():
            yield f"option run(on={engine!r}, {option}=)", {"default": default}


def _options_of(kind: type) -> dict[str, str]:
    return {name: default for name, _, default in _parameters(kind) if default is not None}


def _class_named(name: str) -> type:
    """Finds a class that has no public module path, wherever this release keeps it."""
    pattern = re.compile(rf"(?m)^class {name}\b")
    (path,) = [p for p in (PACKAGE / "clusters").rglob("*.py") if pattern.search(p.read_text())]
    module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    return getattr(importlib.import_module(module.removesuffix(".__init__")), name)


def _flags(parser: argparse.ArgumentParser, command: str = "psclient") -> Entries:
    required = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flags(subparser, f"{command} {name}")
            continue
        names = action.option_strings or [str(action.metavar or action.dest)]
        required += names[:1] if action.required else []
        facts = {
            "is": type(action).__name__.strip("_"),
            "default": repr(action.default),
            "choices": action.choices and list(action.choices),
        }
        yield from ((f"command {command} {name}", facts) for name in names)
    yield f"command {command}", {"required": required}


def _dashboard(client: psclient.Client) -> Entries:
    """Asks a real dashboard for every path that the source of `observe` mentions."""
    _, address, secret_path, *_ = urllib.parse.urlsplit(client.dashboard())
    source = "".join(path.read_text() for path in (PACKAGE / "observe").rglob("*.py"))
    for route in set(re.findall(r'"(/[\w./-]*)"', source)):
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request("GET", secret_path + route[1:])
            response = connection.getresponse()
            body = response.read() if route == "/metrics" else b""  # a stream would never end
        if response.status == 200:
            yield f"route {route}", {"is": response.headers.get_content_type()}
        if route == "/metrics":
            for family in text_string_to_metric_families(body.decode()):
                for sample in family.samples:
                    labels = ",".join(f"{k}={v}" for k, v in sorted(sample.labels.items()))
                    if not re.search(r"=[1-9]", labels):  # task 0 stands for all tasks
                        yield f"metric {sample.name}{{{labels}}}", {"is": family.type}


def _module_of(thing: Any) -> str:
    is_definition = inspect.isclass(thing) or inspect.isfunction(thing)
    return thing.__module__ if is_definition else ""


def _is_ours(thing: Any) -> bool:
    return _module_of(thing).startswith("psclient")


def _is_exported(kind: type) -> bool:
    return kind.__name__ in psclient.__all__


if __name__ == "__main__":
    with psclient.LocalCluster(workers=1, ps=1) as cluster, psclient.Client(cluster) as client:
        lines = [
            f"{json.dumps(key)}: {json.dumps(value)}" for key, value in surface(client).items()
        ]
    print("{\n" + ",\n".join(lines) + "\n}")
