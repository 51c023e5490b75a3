"""The files and modules that travel to every task."""

from __future__ import annotations

import importlib.util
import os
import types
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any


class ShippedFiles:
    """Files and directories, by the name that each has in a task's working directory.

    psclient itself always travels, so that both ends run the same release.

    Args:
        files: Paths, or a dict from name to path.
        modules: Modules or their names. For a module in a package, the whole package travels.
    """

    def __init__(self, files: Any = None, modules: Any = None) -> None:
        self.paths: dict[str, Path] = {}
        named = files.items() if isinstance(files, Mapping) else [(None, f) for f in as_list(files)]
        for name, path in named:
            self.add(path, name)
        self.files = dict(self.paths)
        for module in (*as_list(modules), "psclient"):
            self.add(_source_of(module))

    def add(self, path: Any, name: str | None = None) -> None:
        path = Path(os.path.abspath(os.path.expanduser(path)))
        name = path.name if name is None else name
        if not path.exists():
            raise FileNotFoundError(f"Cannot ship {path}: there is no such file or directory.")
        if os.path.isabs(name) or not Path(name).parts or ".." in Path(name).parts:
            raise ValueError(f"A shipped file's name must be a relative path, not {name!r}.")
        if self.paths.setdefault(name, path) != path:
            raise ValueError(f"Both {self.paths[name]} and {path} would be shipped as {name!r}.")

    def link_into(self, directory: Path) -> None:
        for name, path in self.paths.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).symlink_to(path)

    def zip_into(self, target: str | IO[bytes]) -> None:
        with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
            for name, path in self.paths.items():
                archive.write(path, name)
                for folder, _, files in os.walk(path, followlinks=True):
                    for file in files if Path(folder).name != "__pycache__" else ():
                        source = Path(folder, file)
                        archive.write(source, name / source.relative_to(path))


def as_list(given: Any) -> list[Any]:
    """One thing stands for a list of it."""
    single = isinstance(given, str | os.PathLike | types.ModuleType)
    return [given] if single else list(given or ())


def _source_of(module: Any) -> str:
    name = module.__name__ if isinstance(module, types.ModuleType) else module
    spec = importlib.util.find_spec(name.partition(".")[0]) if isinstance(name, str) else None
    if not spec or not (spec.submodule_search_locations or spec.has_location):
        raise ValueError(f"Cannot ship {module!r}: it is not a module that has a file.")
    return next(iter(spec.submodule_search_locations or [str(spec.origin)]))
