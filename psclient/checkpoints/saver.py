"""`Saver`: which kind of checkpoint a save is, and what the client knows of its moment."""

from __future__ import annotations

import contextlib
import enum
import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from psclient import outages
from psclient.checkpoints.chain import Chain
from psclient.checkpoints.directory import JobStorage, NewCheckpoint
from psclient.checkpoints.frozen_tables import NotFiniteError
from psclient.checkpoints.lanes import Lanes
from psclient.checkpoints.manifest import Manifest
from psclient.checkpoints.moments import Moment, Moments
from psclient.checkpoints.objects import CheckpointedObjects
from psclient.checkpoints.saving import CheckpointWrite
from psclient.core.callbacks import refuse_on_worker_thread
from psclient.core.queue import CoordinatedClosureQueue
from psclient.errors import ParameterServerFailureError
from psclient.membership.membership import Membership
from psclient.variables.entries import Part
from psclient.variables.unsaved import Snapshot, parts_in

Version = tuple[int, int]
Observer = Callable[[CheckpointedObjects, Mapping[str, Any]], object]
Finish = Callable[[], str]
"""The second phase of a save, for any thread. It returns the path of the checkpoint."""


class Want(enum.Enum):
    """What a save is to be. Where there is no chain to add to, each is a full checkpoint."""

    FULL = enum.auto()
    CHANGES = enum.auto()  # an increment, unless the chain has grown long
    LEAST = enum.auto()  # an increment in any case


class _Marked(NamedTuple):
    """A save whose moment has been marked.

    Attributes:
        earlier: The chain that it adds to, if it is an increment.
        if_changed: Whether it may write nothing.
    """

    new: NewCheckpoint
    write: CheckpointWrite
    earlier: Chain | None
    if_changed: bool
    fields: Manifest
    version: Version
    parts: set[Part]
    moment: Moment
    observers: list[Observer]


class Saver:
    """Saves the objects of one client's checkpointers. Any thread may use it.

    Args:
        everything: Returns the objects of each directory.

    Attributes:
        moments: What goes back with the checkpoints.
        storage: The rules of the job that the client is in.
        latest_time: That of the newest checkpoint that has been saved or restored, or 0.
        not_finite: The error of a save that has found such a weight, until a later save or load.
        steps_at_restore: How many steps had finished at the last restore, until the next save.
    """

    def __init__(
        self,
        queue: CoordinatedClosureQueue,
        membership: Membership,
        everything: Callable[[], Collection[CheckpointedObjects]],
    ) -> None:
        self.moments = Moments(self._check_ps)
        self.storage = JobStorage()
        self.latest_time = 0.0
        self.not_finite: str | None = None
        self.steps_at_restore: int | None = None
        self._queue, self._membership, self._everything = queue, membership, everything
        self._lanes = Lanes()
        self._lock = threading.Lock()  # for what a finished save records
        self._progress: dict[str, Callable[[], Any]] = {}
        self._observers: list[Observer] = []
        self._before_rest: list[Callable[[], object]] = []
        self._changes = 0
        self._clock = 0.0

    @property
    def version(self) -> Version:
        """A value that is different after each step, and after each `note_change`."""
        return self._queue.barrier.finished_steps, self._changes

    @property
    def is_fitting(self) -> bool:
        return bool(self._progress)

    def note_change(self) -> None:
        """Records that state has changed without a step, as at the end of an epoch or a `fit`."""
        self._changes += 1

    def note_time(self, saved_at: float) -> None:
        """Makes every later checkpoint newer than `saved_at`, which another clock may have set."""
        self._clock = max(self._clock, saved_at)

    def idle(self, directory: object = None) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which no save is under way, or none in one directory."""
        return self._lanes.idle(directory)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Within this, the client is at rest and no save is under way."""
        refuse_on_worker_thread("save, restore or export")
        with self.idle(), self.at_rest():
            yield

    @contextlib.contextmanager
    def at_rest(self) -> Iterator[None]:
        """Within this, no closure runs, no task joins or leaves, and no other thread is at rest.

        The failure of a ps, before or during the block, comes out as `ParameterServerFailureError`.
        """
        refuse_on_worker_thread("save, restore or export")
        with self._queue.barrier.paused(), self._membership.reconnect_lock, self.naming_lost_ps():
            self._check_ps()
            self._membership.finish_evictions()
            for prepare in self._before_rest.copy():
                prepare()
            yield

    @contextlib.contextmanager
    def naming_lost_ps(self) -> Iterator[None]:
        """Raises `ParameterServerFailureError` in place of an error that a lost ps has caused."""
        try:
            yield
        except tf.errors.OpError as error:
            raise self._membership.check_ps() or error from None

    @contextlib.contextmanager
    def before_each_rest(self, prepare: Callable[[], object]) -> Iterator[None]:
        """Within this, `at_rest` calls `prepare` once the closures have stopped."""
        self._before_rest.append(prepare)
        try:
            yield
        finally:
            self._before_rest.remove(prepare)

    @contextlib.contextmanager
    def saving_progress(
        self, key: str, progress: Callable[[], Any], on_save: Observer
    ) -> Iterator[None]:
        """Within the block, each checkpoint holds `progress()` under `key`.

        `on_save` is called when one is whole, with what was saved and all its progress. If the
        block raises, later checkpoints hold the progress that it had made.
        """
        self._progress[key] = progress
        self._observers.append(on_save)
        last = {}
        try:
            yield
        except BaseException:
            last = {key: progress()}
            raise
        finally:
            for objects in self._everything():
                objects.progress = last
            self._observers.remove(on_save)
            self._progress.pop(key, None)

    def save(self, objects: CheckpointedObjects, want: Want = Want.FULL) -> str:
        """Saves one directory's objects, and returns the checkpoint's path once it is whole."""
        finish = self.begin(objects, want)
        assert finish
        return finish()

    def save_all(self) -> None:
        """Saves what has changed in every directory, at one moment."""
        everything = [*self._everything()]
        for objects in everything:
            objects.directory.claim(to_save=True)
        with self._queue.barrier.paused() if everything else contextlib.nullcontext():
            for objects in everything:
                self.save(objects, Want.CHANGES)

    def begin(
        self, objects: CheckpointedObjects, want: Want, *, after_steps: bool = False
    ) -> Finish | None:
        """Marks the moment of a save, and returns its second phase, which must be called.

        With `after_steps` it returns `None` if there has been no step or other change since the
        last save of that kind, restore or recovery.
        """
        finish = self._begin(objects, want, after_steps)

        def again() -> str:
            return later() if (later := self._begin(objects, want, False)) else ""

        def finish_through_outages() -> str:
            assert finish
            try:
                return finish()
            except OSError as error:  # a file that is half written cannot be taken up again
                if not outages.OUTAGE.search(str(error)):
                    raise
            return outages.patiently(again)

        return finish and finish_through_outages

    def would_wait_for_full(self, objects: CheckpointedObjects) -> bool:
        """Returns whether an increment would have to wait until a full checkpoint is whole."""
        return not objects.chain and self._lanes.has_full(objects.directory)

    def saved_parts(self, but: CheckpointedObjects | None = None) -> set[Part]:
        others = [each for each in self._everything() if each is not but]
        return {part for each in others for part in each.saved_parts}

    def take_snapshot(self, objects: CheckpointedObjects, parts: set[Part]) -> Snapshot:
        """Copies what is neither among the `parts` of `objects` nor saved in another directory."""
        return self.moments.unsaved.take(parts | self.saved_parts(but=objects))

    def moment_of(self, snapshot: Snapshot, progress: dict[str, Any] | None = None) -> Moment:
        return self.moments.take(snapshot, progress, [each.snapshot for each in self._everything()])

    def _begin(self, objects: CheckpointedObjects, want: Want, after_steps: bool) -> Finish | None:
        refuse_on_worker_thread("save, restore or export")

        def is_saved() -> bool:
            last = objects.full_version if want is Want.FULL else objects.saved_version
            return after_steps and last == self.version

        if is_saved():
            return None
        with self._noting_errors(objects), contextlib.ExitStack() as lane:
            objects.directory.claim(to_save=True)
            earlier = self._enter_lane(objects, want, lane)
            if is_saved():  # by the save or the recovery that it has waited for
                return None
            files = lane.enter_context(contextlib.ExitStack())
            marked = self._mark(objects, earlier, files)
            return functools.partial(self._finish, objects, marked, files, lane.pop_all())

    def _enter_lane(
        self, objects: CheckpointedObjects, want: Want, lane: contextlib.ExitStack
    ) -> Chain | None:
        """Waits for a save's turn. Returns the chain that it adds to, if it is an increment."""
        directory = objects.directory

        def is_full() -> bool:
            if want is Want.FULL or not (chain := objects.chain):
                return True
            has_changed = objects.saved_version != self.version
            is_due = want is Want.CHANGES and chain.is_long(has_changed=has_changed)
            return is_due and not self._lanes.has_full(directory)

        while not lane.enter_context(self._lanes.entered(directory, is_full)):
            has_full, chain = self._lanes.has_full(directory), objects.chain
            if chain and directory.ends_with(chain.paths, or_later=has_full):
                return chain
            with self._lock:  # files have been deleted, or a save was cut short as it ended
                objects.chain = None if objects.chain is chain else objects.chain
            lane.close()
        return None

    def _mark(
        self, objects: CheckpointedObjects, earlier: Chain | None, files: contextlib.ExitStack
    ) -> _Marked:
        new = files.enter_context(objects.directory.adding(earlier and earlier.paths))
        place = new.path, new.scratch, earlier
        write = files.enter_context(
            CheckpointWrite(objects.source, *place, objects.finish_restoring)
        )
        self.moments.unsaved.prepare()
        with self.at_rest():
            began = time.monotonic()
            # Recovery orders directories by this time, so it must rise even if the clock does not.
            self._clock = max(time.time(), self._clock + 1e-3)
            version, observers = self.version, self._observers.copy()
            progress = {key: get() for key, get in self._progress.copy().items()}
            fields = Manifest(self._clock, [], [], progress or objects.progress)
            if not earlier:
                objects.source.root.save_counter.assign_add(1)
            write.mark(anchors=not earlier)
            parts = parts_in(item.thing for item in write.items)
            moment = self.moment_of(self.take_snapshot(objects, parts), fields.progress)
            self.steps_at_restore, objects.pause_seconds = None, time.monotonic() - began
            # A backup is there for its progress, and the newest moment must be the newest file.
            is_last = bool(earlier and earlier.saved_at >= objects.saved_at)
            is_alone = is_last and not self._lanes.has_full(objects.directory)
            if_changed = is_alone and not objects.is_backup
        return _Marked(new, write, earlier, if_changed, fields, version, parts, moment, observers)

    def _finish(
        self,
        objects: CheckpointedObjects,
        marked: _Marked,
        files: contextlib.ExitStack,
        lane: contextlib.ExitStack,
    ) -> str:
        with self._noting_errors(objects), lane:
            path = self._write(objects, marked, files)
            if not marked.earlier:
                self._overtake(objects)
                objects.prune(self.storage.deletable)
                objects.call_back(path)
        objects.save_failed, self.not_finite = False, None
        return path

    def _write(
        self, objects: CheckpointedObjects, marked: _Marked, files: contextlib.ExitStack
    ) -> str:
        """Writes a marked save and records it. Returns the path that now stands for its moment."""
        earlier, saved_at = marked.earlier, marked.fields.saved_at
        with files:
            if chain := marked.write.finish(marked.fields, if_changed=marked.if_changed):
                marked.new.commit(saved_at)
        last = chain or earlier
        assert last
        with self._lock:
            self.moments.keep(last.paths[-1], marked.moment)
            if not earlier:
                objects.chain, objects.full_version = last, marked.version
            elif objects.chain is earlier:
                objects.chain = last
            if saved_at > objects.marked_at:
                objects.note_saved(saved_at, last.saved_at, marked.parts, marked.moment.snapshot)
                objects.saved_version = marked.version
                self.latest_time = max(self.latest_time, saved_at)
                for observer in marked.observers:
                    observer(objects, marked.fields.progress)
        return last.paths[-1]

    def _overtake(self, objects: CheckpointedObjects) -> None:
        """Gives a new chain an increment, if the old one has gone on while it was written."""
        lane = self._lanes.entered(objects.directory, lambda: False, from_full=True)
        with lane, contextlib.ExitStack() as files:
            if objects.chain and objects.chain.saved_at < objects.saved_at:
                self._write(objects, self._mark(objects, objects.chain, files), files)

    @contextlib.contextmanager
    def _noting_errors(self, objects: CheckpointedObjects) -> Iterator[None]:
        try:
            with self.naming_lost_ps():
                yield
        except Exception as error:
            objects.save_failed = not isinstance(error, ParameterServerFailureError)
            if isinstance(error, NotFiniteError):
                self.not_finite = str(error)
            raise

    def _check_ps(self) -> None:
        if failure := self._membership.check_ps():
            raise failure
