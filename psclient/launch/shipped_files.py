"""The files and modules that are shipped to every task."""

from __future__ import annotations

import importlib.util
import os
import types
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from psclient import paths


class ShippedFiles:
    """The files and directories that every task gets in its working directory.

    psclient itself is always among them, so that the caller and the tasks run the same release.

    Args:
        files: Paths, or a dict from name to path.
        modules: Modules or their names. For a module in a package, the whole package is shipped.

    Attributes:
        paths: Everything to ship, as a dict from its name in the task to its path here.
        files: The entries of `paths` that came from the argument `files`.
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
        """Ships one more file or directory. By default it keeps its name."""
        if paths.is_url(os.fspath(path)):
            raise ValueError("psclient ships only local files, not URLs. Copy the file here first.")
        path = Path(os.path.abspath(os.path.expanduser(path)))
        name = path.name if name is None else name
        if not path.exists():
            raise FileNotFoundError(f"Cannot ship {path}: there is no such file or directory.")
        if os.path.isabs(name) or not Path(name).parts or ".." in Path(name).parts:
            raise ValueError(f"A shipped file's name must be a relative path, not {name!r}.")
        if self.paths.setdefault(name, path) != path:
            raise ValueError(f"Both {self.paths[name]} and {path} would be shipped as {name!r}.")

    def link_into(self, directory: Path) -> None:
        """Makes a symbolic link to each entry in `directory`, for tasks on this machine."""
        for name, path in self.paths.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).symlink_to(path)

    def zip_into(self, target: str | IO[bytes]) -> None:
        """Writes all the entries to one zip archive, for tasks on other machines."""
        with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
            for name, path in self.paths.items():
                archive.write(path, name)
                for folder, _, files in os.walk(path, followlinks=True):
                    for file in files if Path(folder).name != "__pycache__" else ():
                        source = Path(folder, file)
                        archive.write(source, name / source.relative_to(path))


def link_missing(source: Path, directory: Path) -> None:
    """Makes symbolic links in `directory` to all that `source` has and `directory` lacks."""
    for item in source.iterdir():
        target = directory / item.name
        if not os.path.lexists(target):
            target.symlink_to(item)
        elif item.is_dir() and target.is_dir() and not target.is_symlink():
            link_missing(item, target)


def as_list(given: Any) -> list[Any]:
    """Returns `given` as a list. A single path or module becomes a list of one."""
    single = isinstance(given, str | os.PathLike | types.ModuleType)
    return [given] if single else list(given or ())


def _source_of(module: Any) -> str:
    """Returns the path of a module's file, or of the top-level package that contains it."""
    name = module.__name__ if isinstance(module, types.ModuleType) else module
    spec = importlib.util.find_spec(name.partition(".")[0]) if isinstance(name, str) else None
    if not spec or not (spec.submodule_search_locations or spec.has_location):
        raise ValueError(f"Cannot ship {module!r}: it is not a module that has a file.")
    return next(iter(spec.submodule_search_locations or [str(spec.origin)]))
