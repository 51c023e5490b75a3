"""Prints docs/api.md, which is made from the docstrings. `make docs` writes it."""

from __future__ import annotations

import inspect
import re
import textwrap
from typing import Any, NamedTuple

import psclient
from psclient.checkpoints.warm_start import WarmStartReport
from psclient.data.per_worker_dataset import PerWorkerDataset
from psclient.keras.tables import Table
from psclient.launch.context import TaskContext
from psclient.observe import status

# What functions return is listed too, though there is no need to import it.
RETURNED = (
    TaskContext,
    PerWorkerDataset,
    WarmStartReport,
    Table,
    status.WorkerStatus,
    status.PsStatus,
    status.TableStatus,
    status.Timers,
)
CHAPTERS = {
    "The client": ("Client RemoteValue wait as_completed PerWorkerDataset PerWorkerValues"),
    "Checkpoints": "Checkpointer WarmStartReport restore",
    "Epochs": "ShardedDataset EpochResult EpochProgress",
    "Keras": "Trainer DynamicEmbedding RowwiseAdagrad table Table Publisher",
    "Clusters and jobs": (
        "LocalCluster RayCluster YarnCluster serve run TaskSpec JobEvent current_task TaskContext"
    ),
    "Monitoring": "Status WorkerStatus PsStatus TableStatus Timers Diagnosis",
    "Errors": (
        "FunctionRetryableError ParameterServerFailureError InputError WorkerLostError "
        "NoMatchingWorkerError ClusterUnavailableError"
    ),
}
PREFACE = """# API

<!-- Made from the docstrings by `make docs`. Edit those, and not this page. -->

Every name is in `psclient`, except those in `psclient.keras` and the classes that are only ever
returned. `ParameterServerClient` is another name for `Client`. Bad input raises `ValueError` or
`TypeError` at the call, and a closed client raises `RuntimeError`.

Each example runs alone. It assumes that `psclient`, `keras`, `numpy as np` and `tensorflow as tf`
have been imported. Unless it makes its own, `client` is a `Client` with two workers."""
SECTION = re.compile(
    r"^(Args|Attributes|Raises|Returns):\n((?:(?: {4}.*)?(?:\n|$))+)", re.MULTILINE
)
# An example is one fenced block, indented under its heading.
EXAMPLE = re.compile(r"(?ms)^Example( \(needs an engine\))?:\n+( {4}```python\n.*?^ {4}```)$")


class Example(NamedTuple):
    """The code in one `Example:` section of a docstring."""

    code: str
    needs_engine: bool


def examples(thing: Any) -> list[Example]:
    """Returns the examples in the docstring of `thing`."""
    text = inspect.getdoc(thing) or ""
    found = [
        Example("\n".join(textwrap.dedent(block).splitlines()[1:-1]) + "\n", bool(engine))
        for engine, block in EXAMPLE.findall(text)
    ]
    headings = re.findall(r"(?m)^Examples?\b.*:$", text)
    assert len(headings) == len(found) == text.count("```python"), f"A bad example in:\n{text}"
    return found


def prose(thing: Any) -> str:
    """Returns the docstring of `thing` as Markdown."""

    def as_block(example: re.Match[str]) -> str:
        return f"Example{example[1] or ''}:\n\n{textwrap.dedent(example[2])}"

    def as_list(section: re.Match[str]) -> str:
        entries = re.split(r"\n(?=\S)", textwrap.dedent(section[2]).strip())
        if section[1] == "Returns":
            entries = [" ".join(entries)]
        items = [re.sub(r"^([*\w]+): ", r"`\1`: ", " ".join(entry.split())) for entry in entries]
        return f"{section[1]}:\n\n" + "".join(f"- {item}\n" for item in items) + "\n"

    return EXAMPLE.sub(as_block, SECTION.sub(as_list, inspect.getdoc(thing) or "")).strip()


def signature(name: str, function: Any) -> str:
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name[0] != "_"]
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def members(kind: type) -> dict[str, Any]:
    """Returns the public methods and properties that psclient defines for a class."""
    names: dict[str, Any] = {}
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("psclient") and "tfcompat" not in owner.__module__:
            names.update(vars(owner))
    public = {name: getattr(kind, name) for name in names if not name.startswith(("_", "on_"))}
    return {
        name: m for name, m in public.items() if isinstance(m, property) or inspect.isroutine(m)
    }


def public_things() -> dict[str, Any]:
    """Returns each class and function of the API, by name."""
    things = {name: getattr(psclient, name) for name in psclient.__all__}
    things.update({name: getattr(psclient.keras, name) for name in psclient.keras.__all__})
    things.update({kind.__name__: kind for kind in RETURNED})
    del things["ParameterServerClient"]  # the preface names it
    return things


def describe(name: str, thing: Any) -> list[str]:
    if not inspect.isclass(thing):
        return [signature(name, thing), prose(thing)]
    if issubclass(thing, Exception):
        base = thing.__base__ or Exception
        prefix = "tf.errors." if base.__module__.startswith("tensorflow") else ""
        return [f"A subclass of `{prefix}{base.__name__}`.", prose(thing)]
    parts = [signature(name, thing.__init__)] if "Args:" in (thing.__doc__ or "") else []
    parts.append(prose(thing))
    for key, member in members(thing).items():
        if isinstance(member, property):
            parts += f"#### {name}.{key}", prose(member)
        else:
            parts += f"#### {name}.{key}", signature(key, member), prose(member)
    return parts


def page() -> str:
    things = public_things()
    parts = [PREFACE]
    for chapter, names in CHAPTERS.items():
        parts.append(f"## {chapter}")
        for name in names.split():
            parts += f"### {name}", *describe(name, things.pop(name))
    assert not things, f"Add these to a chapter: {list(things)}"
    bare = [parts[at - 1] for at, part in enumerate(parts) if not part]
    assert not bare, f"These have no docstring: {bare}"
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
