"""Stores in this process, reached through real sockets, and tables to put in them."""

import contextlib
import itertools
import socket

import numpy as np

from psclient.store import plan, specs
from psclient.store.link import Link, LocalConnection, SocketConnection
from psclient.store.server import StoreServer
from psclient.store.specs import Access, Kind, VariableSpec
from psclient.store.store import command
from psclient.tests.support import LIMIT, in_background


class Rig:
    """Some stores, and one owner's way to them. Without `sockets`, a caller runs them itself."""

    def __init__(self, count=2, sockets=False, most_bytes=None):
        self.servers = [StoreServer(most_bytes) for _ in range(count)]
        self._sockets, self._links, self._sessions = sockets, [], []
        self._numbers, self._quotas = itertools.count(100, 100), {}
        self.link, self.tables = self.connect(), []

    def connect(self, owner="owner", **hello):
        self._links.append(Link(self._connection, {"owner": owner, **hello}, self._quotas))
        return self._links[-1]

    def recording_link(self, frames):
        """Returns a link that adds each frame which it sends to a list."""

        class Recording(LocalConnection):
            def send(self, frame):
                frames.append(frame)
                super().send(frame)

        return Link(lambda task: Recording(self.servers[task]), {"owner": "owner"})

    def dial(self, task):
        """Returns a socket whose other end the store of `task` is serving."""
        ours, theirs = socket.socketpair()
        ours.settimeout(LIMIT)
        self._sessions.append(in_background(self.servers[task].serve, theirs))
        return ours

    def ask(self, task, name, /, *arrays, **options):
        return self.link.ask(task, command(name, **options), arrays)

    def ask_all(self, name, /, **options):
        return [self.ask(task, name, **options) for task in range(len(self.servers))]

    def table(self, rows, width, dtype="float32", fill=0, admission=None):
        """Makes a table with a part in each store. One with an `admission` is dynamic."""
        tasks = [*range(len(self.servers))]
        sizes = plan.part_rows(1 << specs.BUCKET_BITS if admission else rows, len(tasks))
        number = next(self._numbers)
        self.tables.append(number)
        spec = VariableSpec(number, "ads", (rows, width), dtype, tasks, sizes, bool(admission))
        samples = [np.full((specs.SAMPLE_ROWS, width), fill, dtype)] * bool(admission)
        return self._create(spec, [np.array(fill, dtype), *samples], admission=admission)

    def slot(self, of, fill=0, width=None):
        shape, dtype = (of.rows, width or of.width), specs.working_dtype(of.dtype)
        spec = of._replace(number=next(self._numbers), shape=shape, dtype=dtype)
        return self._create(spec, [np.array(fill, dtype)], of)

    def read(self, spec):
        """Returns the rows in use."""
        parts = [self.ask(task, "get", number=spec.number + task)[0] for task in spec.tasks]
        return np.concatenate(parts).view(spec.dtype).reshape(-1, spec.width)

    def entries(self, spec):
        parts = [self.ask(task, "entries", number=spec.number + task)[0] for task in spec.tasks]
        return np.concatenate(parts).view(np.int64).reshape(-1, 2)

    def _create(self, spec, arrays, of=None, **options):
        for task, size in enumerate(spec.sizes):
            rows = plan.room_for(spec.rows, size) if spec.is_dynamic else size
            form = {"name": spec.name, "dtype": spec.dtype, "rows": rows, "width": spec.width}
            options["beside"] = of and of.number + task
            self.ask(task, "create", *arrays, number=spec.number + task, **form, **options)
        return spec

    def _connection(self, task):
        if not self._sockets:
            return LocalConnection(self.servers[task])
        with socket.create_server(("127.0.0.1", 0)) as listener:
            connection = SocketConnection(*listener.getsockname(), b"", (LIMIT, LIMIT))
            own = listener.dup()

        def serve():
            with own:
                caller, _ = own.accept()
            self.servers[task].serve(caller)

        self._sessions.append(in_background(serve))
        return connection

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for link in self._links:
            link.close()
        for session in self._sessions:
            with contextlib.suppress(ConnectionError):
                session.result(LIMIT)


def look_up(link, spec, ids, flags=0):
    program = specs.encode([Access(Kind.LOOK_UP, spec, flags)])
    return link.run(program, [np.array(ids, np.int64)])[0]


def update(link, spec, ids, gradient, rule=specs.SGD, slots=(), numbers=(1,), flags=0):
    """Pushes a gradient, which is a dense one if `ids` is `None`."""
    kind, given = (
        (Kind.UPDATE, []) if ids is None else (Kind.UPDATE_ROWS, [np.array(ids, np.int64)])
    )
    access = Access(kind, spec, flags, rule, [slot.number for slot in slots])
    vector = np.pad(np.float64(numbers), (0, specs.NUMBER_COUNT - len(numbers)))
    gradient = np.asarray(gradient, specs.working_dtype(spec.dtype))
    link.run(specs.encode([Access(Kind.NUMBERS, spec), access]), [vector, *given, gradient])
