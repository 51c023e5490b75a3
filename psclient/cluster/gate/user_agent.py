"""Having TensorFlow's own connections show the proofs of this process's tokens.

They travel as gRPC's user agent, which a plain server ignores. TensorFlow reads that from a
variable, once in a process, when it first connects.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import sys
from collections.abc import Iterator
from typing import Any

from psclient import environment

GRPC_OPTION = "grpc.secondary_user_agent"

_is_shown = False


def text(*, store: bool = False) -> str:
    """Returns the user agent. `store` is as for `tokens.held`."""
    from psclient.cluster.gate import tokens  # every import of psclient passes through this module

    return " ".join(tokens.proofs(store=store))


def show(*, store: bool = False) -> None:
    """Sets the variable for good, as a server must: it first connects at some later time."""
    environment.add_grpc_options(f'{GRPC_OPTION}="{text(store=store)}"', replace=True)


@contextlib.contextmanager
def shown(*, store: bool = False) -> Iterator[None]:
    """Sets the variable for a block in which TensorFlow connects, unless an outer block has."""
    global _is_shown
    if _is_shown:
        yield
        return
    with environment.restored(environment.GRPC_OPTIONS):
        show(store=store)
        _is_shown = True
        try:
            yield
        finally:
            _is_shown = False


def show_in_every_strategy() -> None:
    """Has a `ParameterServerStrategy` that the user makes show the proofs too.

    It connects as it is made, before any client can see it. This does not import TensorFlow.
    """
    if tensorflow := sys.modules.get("tensorflow"):
        _wrap_strategy(tensorflow)
    else:
        sys.meta_path.insert(0, _TensorFlowFinder())


def _wrap_strategy(tensorflow: Any) -> None:
    with contextlib.suppress(AttributeError):  # it is another module with that name
        kind = tensorflow.distribute.ParameterServerStrategy
        construct = kind.__init__

        @functools.wraps(construct)
        def construct_with_proofs(*args: Any, **kwargs: Any) -> None:
            with shown(store=True):
                construct(*args, **kwargs)

        kind.__init__ = construct_with_proofs


class _TensorFlowFinder:
    """An entry of `sys.meta_path` that calls `_wrap_strategy` when TensorFlow has been imported."""

    def find_spec(self, name: str, *args: Any) -> importlib.machinery.ModuleSpec | None:
        if name != "tensorflow":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, *args) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                _wrap_strategy(sys.modules[name])

            spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec
