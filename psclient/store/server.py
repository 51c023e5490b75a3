"""A ps's side of each connection to its stores, and which of those stores it keeps."""

from __future__ import annotations

import contextlib
import functools
import json
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from psclient.store.files import FileOpener, open_no_file
from psclient.store.frames import Frame, MalformedFrameError, Purpose
from psclient.store.sockets import ACCEPTED, has_hung_up, receive, shut, watch_peer
from psclient.store.specs import RefusedError, UnreachableError
from psclient.store.store import Errand, Store, Writer, run_no_errand

ABANDONED_SECONDS = 600.0
"""A store whose owner has been away for so long is freed, as TensorFlow frees its own."""
OVERTAKEN_SECONDS = 30.0
"""The same if a later owner is present, which had come before that one left."""

# What Python and NumPy raise for a text or an array that is not as it should be.
_BAD_REQUEST = (
    *(ArithmeticError, AttributeError, LookupError, MemoryError),
    *(RecursionError, TypeError, ValueError),
)


@dataclass(eq=False)
class _Tenancy:
    """One owner's store, and who is connected to it.

    Attributes:
        leased_at: When its first lease began.
        left_at: When its last lease ended.
    """

    store: Store
    sessions: set[Session] = field(default_factory=set)
    leased_at: float | None = None
    left_at: float = field(default_factory=time.monotonic)

    @property
    def is_leased(self) -> bool:
        return any(session.is_lease for session in self.sessions)

    def is_abandoned(self, newest: float) -> bool:
        """Returns whether to free it, given the `leased_at` of the newest owner that is present."""
        away = time.monotonic() - self.left_at
        if self.leased_at is None:
            return away > ABANDONED_SECONDS and not self.sessions
        patience = OVERTAKEN_SECONDS if newest > self.leased_at else ABANDONED_SECONDS
        return not self.is_leased and (newest > self.left_at or away > patience)


class StoreServer:
    """The stores of one ps: one for each *owner*, which is a client's process.

    An owner keeps one connection open as its *lease*. A store whose lease has ended is freed as
    soon as a new owner comes, so a chief that is replaced leaves nothing behind. Otherwise it stays
    for a time, since its owner may only have lost the connection.

    Attributes:
        opener: How the stores that it makes from now on open files. Until it is set, they cannot.
        errand: The same for how they run errands.
    """

    def __init__(self, most_bytes: int | None = None) -> None:
        self._most_bytes = most_bytes or psutil.virtual_memory().total
        self._tenancies: dict[str, _Tenancy] = {}
        self.opener: FileOpener = open_no_file
        self.errand: Errand = run_no_errand
        self._lock = threading.Lock()

    def store_of(self, owner: str) -> Store:
        with self._lock:
            return self._tenancy(owner).store

    def serve(self, connection: socket.socket) -> None:
        """Answers a caller that has shown the token, until it hangs up or breaks the protocol."""
        session = Session(self, functools.partial(shut, connection))
        with connection, contextlib.closing(session), contextlib.suppress(OSError, MemoryError):
            connection.setblocking(True)
            watch_peer(connection)
            connection.sendall(ACCEPTED)
            try:
                while True:
                    frame = receive(connection)
                    # An owner has no fence. What it has given up on must not follow a restore.
                    if not session.is_worker and has_hung_up(connection):
                        return
                    if reply := session.answer(frame):
                        connection.sendall(reply.buffer)
                    del frame, reply
            except MalformedFrameError as error:
                connection.sendall(_failure(error).buffer)

    def join(self, session: Session, owner: str) -> Store:
        """Connects a session to the store of `owner`."""
        with self._lock:
            tenancy = self._tenancy(owner)
            tenancy.sessions.add(session)
            if session.is_lease and tenancy.leased_at is None:
                tenancy.leased_at = time.monotonic()
        self.free_abandoned()
        return tenancy.store

    def leave(self, session: Session) -> None:
        with self._lock:
            for tenancy in self._tenancies.values():
                if session in tenancy.sessions:
                    tenancy.sessions.remove(session)
                    tenancy.left_at = time.monotonic() if session.is_lease else tenancy.left_at
        self.free_abandoned()

    def free_abandoned(self) -> None:
        """Frees each store that has been replaced, or whose owner has been away for long."""
        with self._lock:
            tenancies = self._tenancies
            newest = max((t.leased_at or 0 for t in tenancies.values() if t.is_leased), default=0)
            gone = [owner for owner, tenancy in tenancies.items() if tenancy.is_abandoned(newest)]
            freed = [(tenancy, [*tenancy.sessions]) for tenancy in map(tenancies.pop, gone)]
        for tenancy, sessions in freed:
            for session in sessions:
                session.hang_up()
            tenancy.store.close()

    def _tenancy(self, owner: str) -> _Tenancy:
        if owner not in self._tenancies:
            self._tenancies[owner] = _Tenancy(Store(self._most_bytes, self.opener, self.errand))
        return self._tenancies[owner]


class Session:
    """The answers to one connection's frames. The first of those says who is calling.

    A push has no reply. So its error is the reply to the next frame that has one, and the pushes
    between the two are not carried out.

    Args:
        hang_up: Ends the connection, from any thread.
    """

    def __init__(self, server: StoreServer, hang_up: Callable[[], object] = lambda: None) -> None:
        self.hang_up = hang_up
        self.is_lease = self.is_worker = False
        self._server = server
        self._store: Store | None = None
        self._writer = Writer()  # unless it names one, nobody can close this
        self._error: Frame | None = None

    def answer(self, frame: Frame) -> Frame | None:
        """Carries out a frame, and returns the reply to it, if it has one."""
        reply = None
        try:
            with self._writer.lock:
                if not self._writer.is_open:
                    raise UnreachableError("This ps no longer admits that worker.")
                reply = None if self._error else self._carry_out(frame)
        except (UnreachableError, *_BAD_REQUEST) as error:
            self._error = self._error or _failure(error)
        if frame.purpose is Purpose.PUSH:
            return None
        reply, self._error = self._error or reply, None
        return reply

    def close(self) -> None:
        self._server.leave(self)

    def _carry_out(self, frame: Frame) -> Frame | None:
        if (frame.purpose is Purpose.HELLO) == bool(self._store) or frame.purpose >= Purpose.DONE:
            raise RefusedError("A connection must begin with one greeting, and send no reply.")
        if not self._store:
            self._greet(**json.loads(frame.text))
        elif frame.purpose is Purpose.ASK:
            if self.is_worker:
                raise RefusedError("A worker may only pull and push.")
            return Frame.of(Purpose.DONE, b"", self._store.ask(frame.text, frame.arrays()))
        elif frame.purpose is not Purpose.SYNC:
            return self._store.run(frame, self._writer)
        return Frame.of(Purpose.DONE)

    def _greet(self, owner: str, writer: str = "", is_lease: bool = False) -> None:
        self.is_lease, self.is_worker = bool(is_lease), bool(writer)
        store = self._server.join(self, str(owner))
        if writer:
            self._writer = store.writer(writer)
            self._writer.on_close = self.hang_up
        self._store = store


def _failure(error: Exception) -> Frame:
    purpose = Purpose.UNREACHABLE if isinstance(error, UnreachableError) else Purpose.REFUSED
    text = str(error) if isinstance(error, UnreachableError | RefusedError) else repr(error)
    return Frame.of(purpose, text[:2000].encode(errors="replace"))
