"""What runs in YARN's containers: a relay for each task, and a watchdog in the master."""

from __future__ import annotations

import collections
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from psclient.clusters.process.fork_client import Nursery
from psclient.clusters.process.messages import Report

HEARTBEAT = "heartbeat"
LUGGAGE = "psclient-luggage"
_LONGEST_PAUSE = 0.5  # seconds; every container polls the one master
_PIECE_BYTES = 1 << 20  # well within the largest message that skein takes


class Mail:
    """Messages of any size, in order, through the application's key-value store.

    Each box has one sender. A message is a run of numbered pieces, whose first byte says whether
    there are more.
    """

    def __init__(self, store: Any) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._numbers: collections.Counter[str] = collections.Counter()
        self._pieces: collections.defaultdict[str, list[bytes]] = collections.defaultdict(list)

    def send(self, box: str, message: Any) -> None:
        data = pickle.dumps(message)
        with self._lock:
            for end in range(_PIECE_BYTES, len(data) + _PIECE_BYTES, _PIECE_BYTES):
                self._store[self._key(box)] = (
                    bytes([end < len(data)]) + data[end - _PIECE_BYTES : end]
                )
                self._numbers[box] += 1

    def receive(self, box: str) -> Iterator[Any]:
        """Yields the messages of one box, and waits for each in turn.

        It polls. skein's `wait` depends on a stream that two threads of the master can write to at
        once, which gRPC does not allow.
        """
        while True:
            pause = 0.01
            while not self._store.exists(self._key(box)):
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            yield from self._take(box)

    def collect(self, prefix: str) -> Iterator[tuple[str, Any]]:
        """The messages that have come, in all boxes under `prefix`."""
        for key in sorted(self._store.list_keys(prefix=prefix)):
            box = key.rpartition("/")[0]
            yield from ((box, message) for message in self._take(box))

    def _take(self, box: str) -> Iterator[Any]:
        piece = self._store.pop(self._key(box))
        self._numbers[box] += 1
        self._pieces[box].append(piece[1:])
        if not piece[0]:
            yield pickle.loads(b"".join(self._pieces.pop(box)))

    def _key(self, box: str) -> str:
        return f"{box}/{self._numbers[box]:012}"


def relay(app: Any) -> None:
    """The container's id says which box holds its order. The caller ends it."""
    me, mail = os.environ["SKEIN_CONTAINER_ID"], Mail(app.kv)
    for item in Path(LUGGAGE).iterdir():  # which is read-only
        if not os.path.lexists(item.name):
            os.symlink(item, item.name)
    inbox, reports = mail.receive(f"down/{me}"), queue.SimpleQueue[Report]()
    preload, env, order = next(inbox)
    nursery = Nursery(reports.put, os.environ["NM_HOST"], preload, env, [os.getcwd()])
    nursery.send("launch", 0, order)

    def send_reports() -> None:
        try:
            while True:
                batch = [reports.get()]
                mail.send(f"up/{me}", batch + [reports.get() for _ in range(reports.qsize())])
                time.sleep(0.05)  # so that a burst of output is one message
        finally:
            os._exit(1)

    threading.Thread(target=send_reports, daemon=True).start()
    for message in inbox:
        nursery.send("tell", 0, message)


def watch(app: Any, patience: float) -> None:
    """Ends the application when the caller has stopped beating, as it does if it is killed."""
    beat, heard = None, time.monotonic()
    while time.monotonic() < heard + patience:
        time.sleep(min(1, patience / 4))
        if (latest := app.kv.get(HEARTBEAT)) != beat:
            beat, heard = latest, time.monotonic()
    app.shutdown("FAILED", f"The program that started this has been silent for {patience} s.")


if __name__ == "__main__":
    import skein

    application = skein.ApplicationClient.from_current()
    if sys.argv[1:]:
        watch(application, float(sys.argv[1]))
    else:
        relay(application)
