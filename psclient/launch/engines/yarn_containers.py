"""Asks YARN for the container of each task, and asks again if skein loses the request.

A *launch* is one request of the `TaskSupervisor` for a process. Each gets one container.

skein's master gives each request a priority, and uses that number again as soon as the request
has been granted. YARN keeps one request for each priority. If a smaller request takes the number
before the master's next heartbeat, that heartbeat carries both "one small container" and "no more
large ones" under one priority. The second overwrites the first, and the small container stays
REQUESTED for ever.

The first containers are therefore part of the application's spec, where no number can be used
twice. A later request is *at risk* if one of another size ended just before it. If YARN does not
grant it soon, it is made again. `test_yarn_grants_a_small_container_right_after_a_large_one`
covers both cases.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from psclient.launch.engines.yarn_node import Mailboxes
from psclient.launch.task_spec import TaskSpec

_RISK_SECONDS = 10.0  # twice the longest time between two heartbeats of skein's master


@dataclass
class _Request:
    """A request for a container that YARN has not granted yet.

    Attributes:
        at_risk: Whether skein may have lost it. `None` until the next `renew_lost_requests`.
        messages: What has been sent to the container. A new request needs it all again.
    """

    job: str
    made_at: float
    at_risk: bool | None
    messages: list[Any] = field(default_factory=list)


class Containers:
    """Requests and kills the containers of one YARN application, and sends them messages.

    Any thread may call its methods.
    """

    def __init__(self, app: Any, mailboxes: Mailboxes, tasks: Mapping[str, TaskSpec]) -> None:
        self._app = app
        self._mailboxes = mailboxes
        self._sizes = {job: (spec.memory, spec.vcores, spec.gpus) for job, spec in tasks.items()}
        # skein gives these ids to the containers in the application's spec.
        self._unclaimed = {
            job: [f"{job}_{n}" for n in range(spec.instances)] for job, spec in tasks.items()
        }
        self._lock = threading.RLock()
        self._ids: dict[int, str] = {}
        self._launch_ids: dict[str, int] = {}
        self._requests: dict[int, _Request] = {}
        self._request_ended_at: dict[tuple[int, int, int], float] = {}  # by size

    def container_of(self, launch_id: int) -> str | None:
        """Returns the id of a launch's container, or `None` once it has been released."""
        return self._ids.get(launch_id)

    def launch_in(self, container_id: str) -> int | None:
        """Returns the launch that a container was given to, even if that has been released."""
        return self._launch_ids.get(container_id)

    def request(self, launch_id: int, job: str) -> None:
        """Gives a launch one of the first containers, or asks YARN for another."""
        with self._lock:
            unclaimed = self._unclaimed[job]
            request = _Request(job, time.monotonic(), at_risk=False if unclaimed else None)
            container_id = unclaimed.pop(0) if unclaimed else self._app.add_container(job).id
            self._ids[launch_id], self._launch_ids[container_id] = container_id, launch_id
            self._requests[launch_id] = request

    def send(self, launch_id: int, message: Any) -> None:
        """Leaves a message for a launch's container, unless that has been released."""
        with self._lock:
            if request := self._requests.get(launch_id):
                request.messages.append(message)
            if container_id := self._ids.get(launch_id):
                self._mailboxes.send(f"down/{container_id}", message)

    def release(self, launch_id: int) -> None:
        """Kills a launch's container, or withdraws the request for it."""
        with self._lock:
            if launch_id in self._requests:
                self._end_request(launch_id)
            if container_id := self._ids.pop(launch_id, None):
                self._app.kill_container(container_id)

    def renew_lost_requests(self) -> None:
        """Notes which requests YARN has granted, and repeats those that may have been lost."""
        with self._lock:
            if not self._requests:
                return
            waiting = {each.id for each in self._app.get_containers(states=["REQUESTED"])}
            for launch_id in list(self._requests):
                if self._ids[launch_id] not in waiting:
                    self._end_request(launch_id)
            for launch_id, request in list(self._requests.items()):
                if request.at_risk is None:
                    request.at_risk = any(
                        size != self._sizes[request.job] and at > request.made_at - _RISK_SECONDS
                        for size, at in self._request_ended_at.items()
                    )
                if request.at_risk and time.monotonic() > request.made_at + _RISK_SECONDS:
                    self._renew(launch_id, request)

    def _end_request(self, launch_id: int) -> None:
        self._request_ended_at[self._sizes[self._requests.pop(launch_id).job]] = time.monotonic()

    def _renew(self, launch_id: int, request: _Request) -> None:
        old_id = self._ids[launch_id]
        self.request(launch_id, request.job)  # first, so that the old priority is not used again
        del self._launch_ids[old_id]
        for message in request.messages:
            self.send(launch_id, message)
        self._app.kill_container(old_id)
        self._app.kv.discard_prefix(f"down/{old_id}/")
