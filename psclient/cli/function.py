"""Finding the function that FUNCTION names, and giving it the arguments of `--arg`."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple


class FunctionName(NamedTuple):
    """Where a function is: its module, its own name, and the folder to import the module from."""

    module: str
    name: str
    folder: Path
    file: Path | None  # set if the user named a file rather than a module

    @classmethod
    def parse(cls, text: str) -> FunctionName:
        """Reads "file.py:name" or "package.module:name". Neither has to exist."""
        module, _, name = text.rpartition(":")
        if not module or not name:
            raise ValueError(f"Name the function as file.py:name or module:name, not {text!r}.")
        if module.endswith(".py"):
            if "." in Path(module).stem:
                raise ValueError(f"Python cannot import {module}, since its name has a second dot.")
            return cls(Path(module).stem, name, Path(module).parent.absolute(), Path(module))
        return cls(module, name, Path.cwd(), None)

    def make_importable(self) -> None:
        """Lets this process import the module and its neighbours."""
        sys.path.insert(0, str(self.folder))

    def load(self, arguments: Mapping[str, Any]) -> Callable[[Any], Any]:
        """Imports the function, and returns it as one that takes only a client."""
        if self.file and not self.file.is_file():
            raise FileNotFoundError(f"There is no file {self.file}.")
        self.make_importable()
        try:
            module = importlib.import_module(self.module)
        except Exception as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if missing and f"{self.module}.".startswith(f"{missing}."):
                raise ValueError(f"There is no module {self.module!r}.") from None
            raise ImportError(f"{self.module} raised an error while it was imported.") from error
        function = getattr(module, self.name, None)
        if not callable(function):
            raise ValueError(f"{self.module} has no function {self.name!r}.")
        self._check_arguments(function, arguments)
        return functools.partial(function, **arguments) if arguments else function

    def _check_arguments(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        try:
            # A decorator may supply arguments of its own, so only the outermost function counts.
            signature = inspect.signature(function, follow_wrapped=False)
        except (TypeError, ValueError):  # some callables have no signature
            return
        try:
            signature.bind_partial(None, **arguments)  # names a misspelt one before a missing one
            signature.bind(None, **arguments)
        except TypeError as error:
            raise ValueError(
                f"Cannot call {self.name}{signature}: {error}. It is given the client, and then "
                "each --arg NAME=VALUE."
            ) from None


def print_result(result: Any) -> None:
    """Prints what the function returned, if it returned anything."""
    if result is not None:
        print(result)
