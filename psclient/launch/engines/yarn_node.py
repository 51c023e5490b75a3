"""The program that runs in each YARN container, and the mailboxes that connect it to the caller.

In a task's container it runs the task. In the master's, it watches the caller's heartbeat.
"""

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

from psclient import termination
from psclient.launch.engines.yarn_memory import use_small_stacks
from psclient.launch.engines.yarn_proxy import connect_directly
from psclient.launch.process.fork_client import ForkServerClient
from psclient.launch.process.messages import ProcessEvent
from psclient.launch.shipped_files import link_missing

HEARTBEAT = "heartbeat"
SHIPPED_DIRECTORY = "psclient-shipped"
_MAX_POLL_SECONDS = 0.5  # every container polls the one master
_PIECE_BYTES = 1 << 20  # well within the largest message that skein takes


class Mailboxes:
    """Carries messages of any size, in order, through the application's key-value store.

    A mailbox is a prefix of keys, and has one sender: "down/ID" goes to a container, and "up/ID"
    comes from it. A message is stored as numbered pieces. The first byte of each piece says whether
    another follows.

    The master's web page shows each value that is valid UTF-8. A pickle never is, which keeps the
    job's token off that page.
    """

    def __init__(self, store: Any) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._numbers: collections.Counter[str] = collections.Counter()
        self._pieces: collections.defaultdict[str, list[bytes]] = collections.defaultdict(list)

    def send(self, mailbox: str, message: Any) -> None:
        data = pickle.dumps(message)
        with self._lock:
            for end in range(_PIECE_BYTES, len(data) + _PIECE_BYTES, _PIECE_BYTES):
                self._store[self._key(mailbox)] = (
                    bytes([end < len(data)]) + data[end - _PIECE_BYTES : end]
                )
                self._numbers[mailbox] += 1

    def receive(self, mailbox: str) -> Iterator[Any]:
        """Yields the messages of one box, and waits for each in turn.

        It polls. skein's `wait` depends on a stream that two threads of the master can write to at
        once, which gRPC does not allow.
        """
        while True:
            pause = 0.01
            while not self._store.exists(self._key(mailbox)):
                time.sleep(pause)
                pause = min(2 * pause, _MAX_POLL_SECONDS)
            yield from self._take_piece(mailbox)

    def collect(self, prefix: str) -> Iterator[tuple[str, Any]]:
        """Yields each message that is ready in the mailboxes under `prefix`, without waiting."""
        for key in sorted(self._store.list_keys(prefix=prefix)):
            mailbox = key.rpartition("/")[0]
            yield from ((mailbox, message) for message in self._take_piece(mailbox))

    def _take_piece(self, mailbox: str) -> Iterator[Any]:
        piece = self._store.pop(self._key(mailbox))
        self._numbers[mailbox] += 1
        self._pieces[mailbox].append(piece[1:])
        if not piece[0]:
            yield pickle.loads(b"".join(self._pieces.pop(mailbox)))

    def _key(self, mailbox: str) -> str:
        return f"{mailbox}/{self._numbers[mailbox]:012}"


def run_container(app: Any) -> None:
    """Runs this container's task under a fork server, and relays its messages both ways.

    The first message says what to run. This never returns: the caller kills the container.
    """
    container_id, mailboxes = os.environ["SKEIN_CONTAINER_ID"], Mailboxes(app.kv)
    # That directory is read-only, so the task works in this one, with links to the files.
    link_missing(Path(SHIPPED_DIRECTORY).absolute(), Path.cwd())
    inbox, events = mailboxes.receive(f"down/{container_id}"), queue.SimpleQueue[ProcessEvent]()
    env, entry_point = next(inbox)
    terminating = threading.Event()

    def on_event(event: ProcessEvent) -> None:
        # After SIGTERM the container itself ends, and YARN's report of that has the real cause.
        if not (terminating.is_set() and event.kind == "exit" and event.detail):
            events.put(event)

    def terminate() -> None:
        terminating.set()
        fork_client.terminate()

    fork_client = ForkServerClient(on_event, os.environ["NM_HOST"], (), env, [os.getcwd()])
    fork_client.send_command("launch", 0, entry_point)

    def send_events() -> None:
        try:
            while True:
                batch = [events.get()]
                mailboxes.send(
                    f"up/{container_id}", batch + [events.get() for _ in range(events.qsize())]
                )
                time.sleep(0.05)  # so that a burst of output is one message
        finally:
            os._exit(1)

    threading.Thread(target=send_events, daemon=True).start()
    with termination.SigtermHandler(terminate):
        for message in inbox:
            fork_client.send_command("send_message", 0, message)


def watch_heartbeat(app: Any, timeout: float) -> None:
    """Ends the application when the caller's heartbeat has stopped for `timeout` seconds."""
    heartbeat, changed_at = None, time.monotonic()
    while time.monotonic() < changed_at + timeout:
        time.sleep(min(1, timeout / 4))
        if (latest := app.kv.get(HEARTBEAT)) != heartbeat:
            heartbeat, changed_at = latest, time.monotonic()
    app.shutdown("FAILED", f"The program that started this has been silent for {timeout} s.")


if __name__ == "__main__":
    use_small_stacks()
    import skein

    connect_directly(skein)
    application = skein.ApplicationClient.from_current()
    if sys.argv[1:]:
        watch_heartbeat(application, float(sys.argv[1]))
    else:
        run_container(application)
