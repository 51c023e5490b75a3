"""`Publications`: which of a version and a change comes next, and the two phases of writing it."""

from __future__ import annotations

import contextlib
import functools
import operator
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.checkpoints.bundle_writer import BundleWriter
from psclient.checkpoints.frozen_tables import NotFiniteError
from psclient.checkpoints.saving import check_finite
from psclient.checkpoints.stored_tables import Earlier
from psclient.process_state import PROCESS
from psclient.serving import changes, export
from psclient.serving.changes import OrdinaryChange
from psclient.serving.served_tables import ChangedTables
from psclient.serving.versions import VersionFolder
from psclient.store.specs import DTYPES
from psclient.tfcompat.checkpoints import is_mutable_table
from psclient.tfcompat.export import captured_resources
from psclient.tfcompat.keras.exporting import archive_of
from psclient.tfcompat.keras.state import layers_in, storage_of
from psclient.tfcompat.patches import own_executor
from psclient.tfcompat.variables import unwrap_variable
from psclient.variables.registry import captured_parts
from psclient.variables.stored import dynamic
from psclient.variables.stored.variable import StoredVariable

# A server that starts must apply every change, and keeps a row for each id that it has ever had.
# So a new version follows this many changes, or more bytes than both these and the version has.
MOST_CHANGES, LEAST_CHANGED_BYTES = 1000, 256 << 20

Finish = Callable[[], str]
"""The second phase of a publication, for any thread. It returns the path."""


@dataclass(eq=False)
class _Version:
    """The newest SavedModel, with what its next change goes on from.

    Attributes:
        variables: Those that it reads, in the order of their keys in a change.
        makeup: As `_makeup_of` returned when it was traced.
        takes_changes: Whether changes can hold all its state.
        room: How many more bytes its changes may have.
        tables: With `prints`, the moment of its last change.
    """

    variables: list[Any]
    makeup: list[Any]
    takes_changes: bool
    identity: int = field(default_factory=lambda: secrets.randbits(63))
    number: int = 0
    changes: int = 0
    room: int = 0
    is_direct: bool = False
    tables: Mapping[int, Earlier] = field(default_factory=dict)
    prints: Mapping[str, np.ndarray] = field(default_factory=dict)


class Publications:
    """The versions and changes of one Keras model in one folder. One is written at a time.

    Args:
        signature: The `input_signature` of its export.
    """

    def __init__(self, model: Any, folder: VersionFolder, signature: Any) -> None:
        self._model, self._folder, self._signature = model, folder, signature
        self._version: _Version | None = None
        self._lock = threading.Lock()

    def check(self) -> None:
        """Raises if a model that has been built cannot be exported."""
        if self._model.built and not self._version:
            archive_of(self._model, self._signature)

    def begin(self, *, full: bool = False, may_trace: bool = True) -> Finish | None:
        """Marks the moment of a publication, and returns its second phase, which must be called.

        A version calls the model. Without `may_trace` it is a change of any size, or else `None`.
        """
        with _publishing(), contextlib.ExitStack() as held:
            held.enter_context(self._lock)
            scratch = held.enter_context(self._folder.writing())
            files, write = held.enter_context(contextlib.ExitStack()), None
            if (version := self._version) and not full and self._can_follow(version):
                if not may_trace or (version.changes < MOST_CHANGES and version.room > 0):
                    write, size = self._mark_change(version, scratch, files)
                    write = None if may_trace and size > version.room else write
            if may_trace and not write:
                files.close()
                write = self._mark_version(scratch, files)
            return write and functools.partial(_finish, write, held.pop_all())

    def _can_follow(self, version: _Version) -> bool:
        """Returns whether a change could take a version to the model as it is."""
        makeup = _makeup_of(self._model)
        return (
            version.takes_changes
            and len(makeup) == len(version.makeup)
            and all(map(operator.is_, makeup, version.makeup))
            and self._folder.ends_with(version.number, version.changes)
        )

    def _mark_version(self, scratch: str, files: contextlib.ExitStack) -> Finish:
        archive, trace = archive_of(self._model, self._signature)
        variables = _changeable_variables(trace)
        version = _Version(variables or [], _makeup_of(self._model), variables is not None)
        changes.add_endpoint(archive, version.variables, version.identity)
        writes: list[export.VariablesWrite] = []
        with export.variables_left_to(writes.append):
            archive.write_out(scratch, verbose=False)
        write = files.enter_context(*writes)
        write.prepare(self._weights(), has_room=True)
        with PROCESS.at_rest():
            write.mark()
            version.prints = {k: each.prints for k, each in self._read_ordinary(version).items()}

        def finish() -> str:
            with files:
                version.room = max(write.finish(), LEAST_CHANGED_BYTES)
            version.tables, version.is_direct = write.stored.baselines(), write.route.is_direct
            version.number, path = self._folder.add_version(scratch)
            self._version = version
            return path

        return finish

    def _mark_change(
        self, version: _Version, scratch: str, held: contextlib.ExitStack
    ) -> tuple[Finish, int]:
        """Returns the second phase of a change, and about how many bytes it will write."""
        keyed, weights = {str(k): v for k, v in enumerate(version.variables)}, self._weights()
        in_store = {key: each for key, each in keyed.items() if isinstance(each, StoredVariable)}
        checked = {key: weights[id(each)] for key, each in in_store.items() if id(each) in weights}
        stored = ChangedTables(in_store, checked)
        path = f"{scratch}/{changes.BUNDLE}"
        files = held.enter_context(BundleWriter(path, stored.sizes, is_direct=version.is_direct))
        stored.prepare()
        with PROCESS.at_rest():
            held.enter_context(stored.frozen(files.save))
            ordinary = self._read_ordinary(version)
        stored.choose_rows(version.tables)

        def finish() -> str:
            number = version.changes + 1
            files.add_array(changes.HEADER, np.array([version.identity, number], np.int64))
            for key, value in stored.fetch_small().items():
                files.add_array(key, value)
            for key, each in ordinary.items():
                each.write(files, key)
            stored.write(files)
            size = files.finish()
            shown = self._folder.add_change(scratch, version.number, number)
            version.tables = stored.baselines()
            version.prints = {key: each.prints for key, each in ordinary.items()}
            version.changes, version.room = number, version.room - size
            return shown

        return finish, stored.bytes + sum(each.bytes for each in ordinary.values())

    def _read_ordinary(self, version: _Version) -> dict[str, OrdinaryChange]:
        weights, found = self._weights(), {}
        for key, each in enumerate(version.variables):
            if not isinstance(each, StoredVariable):
                check = functools.partial(_check_weight, weights.get(id(each)))
                found[str(key)] = OrdinaryChange(each, version.prints.get(str(key)), check)
        return found

    def _weights(self) -> dict[int, str]:
        """Returns the name of each trainable variable, by the id of its inside."""
        return {id(unwrap_variable(storage_of(w))): w.path for w in self._model.trainable_weights}


def _finish(write: Finish, held: contextlib.ExitStack) -> str:
    with _publishing(), held:
        return write()


@contextlib.contextmanager
def _publishing() -> Iterator[None]:
    try:
        with PROCESS.naming_lost_ps(), own_executor():
            yield
    except NotFiniteError as error:
        raise NotFiniteError(error.name, "nothing was published") from None


def _check_weight(name: str | None, value: tf.Tensor) -> None:
    if name:
        check_finite({name: name}, [name], [value])


def _changeable_variables(trace: Any) -> list[Any] | None:
    """Returns the variables that a trace reads, or `None` if it has state that no change holds."""
    is_split = (len(use.entry.parts) > len(use.parts) for use in captured_parts(trace).values())
    variables = [*{id(each): each for each in map(unwrap_variable, trace.variables)}.values()]
    if (
        any(is_split)
        or any(map(is_mutable_table, captured_resources(trace)))
        or not all(v.dtype.name in DTYPES and v.shape.is_fully_defined() for v in variables)
    ):
        return None
    return [each for each in variables if getattr(each, "role", dynamic.ROWS) == dynamic.ROWS]


def _makeup_of(model: Any) -> list[Any]:
    """Returns the objects that a trace holds for good: variables, and what `adapt` replaces."""
    adapted = (vars(layer) for layer in layers_in(model) if hasattr(layer, "adapt"))
    names = "lookup_table", "idf_weights_const", "bin_boundaries", "mean", "variance"
    return [*model.weights, *(fields.get(name) for fields in adapted for name in names)]
