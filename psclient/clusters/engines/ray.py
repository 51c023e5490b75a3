"""Tasks on Ray: an actor for each, with a nursery inside."""

from __future__ import annotations

import contextlib
import io
import pickle
import threading
from collections.abc import Callable, Mapping
from typing import Any

from psclient.clusters.engines.base import Engine, Setup, need
from psclient.clusters.managed import ManagedCluster
from psclient.clusters.process.messages import Order, Report
from psclient.clusters.task_spec import MIB, TaskSpec

_CLOSING_SECONDS = 10.0


class RayCluster(ManagedCluster):
    """Worker and ps tasks on a Ray cluster. One that is lost is replaced, and rejoins.

    Args:
        workers: How many worker tasks to start, or a `TaskSpec`.
        ps: Likewise, for parameter servers.
        **options: `address`, for `ray.init` if that has not been called; and `env`, `files`,
            `modules`, `environment` (a `runtime_env`) and `start_timeout`, as for `run`.
    """

    def __init__(self, workers: TaskSpec | int = 2, ps: TaskSpec | int = 1, **options: Any) -> None:
        super().__init__("ray", workers, ps, **options)


class RayEngine(Engine):
    """The actors belong to this process, so Ray ends them if it dies."""

    def __init__(
        self, setup: Setup, deliver: Callable[[Report], None], address: str | None = None
    ) -> None:
        super().__init__(setup, deliver)
        if not isinstance(setup.environment or {}, Mapping):
            raise ValueError(f"On Ray, environment is a runtime_env, not {setup.environment!r}.")
        self._ray = need("ray", "ray")
        self._address = address
        self._options = {job: _actor_options(spec) for job, spec in setup.tasks.items()}
        self._actors: dict[int, tuple[Any, str]] = {}
        self._placed: set[int] = set()  # the launches whose actors Ray has started
        self._threads: list[threading.Thread] = []
        self._janitor: Any = None
        self._connected = False

    def open(self) -> None:
        ray = self._ray
        if not ray.is_initialized():
            self._connected = True
            ray.init(self._address)
        self.setup.luggage.zip_into(archive := io.BytesIO())
        self._luggage = ray.put(archive.getvalue())
        self._host, lifeline, janitor = map(ray.remote, _actor_classes())
        self._lifeline = lifeline.options(num_cpus=0, max_restarts=-1).remote()
        self._janitor = janitor.options(num_cpus=0, lifetime="detached").remote(self._lifeline)

    def launch(self, ticket: int, order: Order) -> None:
        actor = self._host.options(
            **self._options[order.task.job],
            runtime_env=dict(self.setup.environment or {}),
            scheduling_strategy="SPREAD",
            max_concurrency=2,
        ).remote(self._luggage, self.setup.preload, dict(self.setup.env), _command("launch", order))
        self._actors[ticket] = actor, order.task.job
        self._update_request()
        self._in_background(self._collect, ticket, actor)

    def tell(self, ticket: int, message: Any) -> None:
        if entry := self._actors.get(ticket):
            entry[0].obey.remote(_command("tell", message))

    def release(self, ticket: int) -> None:
        if entry := self._actors.pop(ticket, None):
            self._update_request()
            self._in_background(self._dismiss, entry[0])

    def explain(self, ticket: int) -> str:
        if ticket in self._placed:
            return "Ray has started its actor, and its process is still starting up."
        wanted = (
            _bundle(self.setup.tasks[self._actors[ticket][1]]) if ticket in self._actors else {}
        )
        free = {name: self._ray.available_resources().get(name, 0) for name in wanted}
        return f"It asks Ray for {wanted}, and the cluster has {free} free."

    def close(self, error: BaseException | None) -> None:
        ray = self._ray
        try:
            if ray.is_initialized() and self._janitor:
                actors, self._actors = self._actors, {}
                self._update_request()
                for actor, _ in actors.values():
                    self._in_background(self._dismiss, actor)
                ray.kill(self._janitor)
                ray.kill(self._lifeline)
                for thread in self._threads:
                    thread.join(2 * _CLOSING_SECONDS)
        finally:
            if self._connected:
                ray.shutdown()

    def _update_request(self) -> None:
        """Has the autoscaler add all the nodes that are wanted at once, and keep them."""
        bundles = [_bundle(self.setup.tasks[job]) for _, job in self._actors.copy().values()]
        with contextlib.suppress(Exception):  # the actors' own deaths say that Ray has gone
            need("ray.autoscaler.sdk", "ray").request_resources(bundles=bundles)

    def _collect(self, ticket: int, actor: Any) -> None:
        try:
            self._ray.get(actor.__ray_ready__.remote())
            self._placed.add(ticket)
            while True:
                for report in pickle.loads(self._ray.get(actor.collect.remote())):
                    self.deliver(report._replace(ticket=ticket))
        except Exception as error:
            self.deliver(Report(ticket, "exit", f"lost its actor ({str(error).strip()})"))
        finally:
            self._placed.discard(ticket)

    def _dismiss(self, actor: Any) -> None:
        with contextlib.suppress(Exception):
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.get(actor.__ray_ready__.remote(), timeout=2)  # else it was never placed
                self._ray.get(actor.close.remote(), timeout=_CLOSING_SECONDS)
            self._ray.kill(actor)

    def _in_background(self, target: Callable[..., None], *args: Any) -> None:
        thread = threading.Thread(target=target, args=args, name="psclient-ray", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]


def _bundle(spec: TaskSpec) -> dict[str, float]:
    gpus = {"GPU": spec.gpus} if spec.gpus else {}
    return {"CPU": spec.vcores, "memory": spec.memory * MIB, **gpus, **(spec.resources or {})}


def _actor_options(spec: TaskSpec) -> dict[str, Any]:
    key, equals, value = (spec.label or "").partition("=")
    if spec.label and not equals:
        raise ValueError(f'On Ray, a label has the form "key=value", not {spec.label!r}.')
    return {
        "num_cpus": spec.vcores,
        "num_gpus": spec.gpus,
        "memory": spec.memory * MIB,
        "resources": dict(spec.resources or {}),
        "label_selector": {key: value} if key else None,
    }


def _command(name: str, argument: Any) -> bytes:
    """Pickled, because an actor cannot import psclient until it has unpacked its luggage."""
    return pickle.dumps((name, 0, argument))


def _actor_classes() -> tuple[type, ...]:
    """Made in a function, and with their own imports, so that they travel whole."""
    import pickle
    import queue
    import sys
    import tempfile
    import zipfile

    import ray

    class Host:
        def __init__(self, luggage: bytes, preload: Any, env: Any, command: bytes) -> None:
            self._directory = tempfile.TemporaryDirectory(prefix="psclient-")
            here = self._directory.name
            zipfile.ZipFile(io.BytesIO(luggage)).extractall(here)
            sys.path.insert(0, here)
            from psclient.clusters.process.fork_client import Nursery

            self._reports: queue.SimpleQueue[Any] = queue.SimpleQueue()
            host = ray.util.get_node_ip_address()
            self._nursery = Nursery(self._reports.put, host, preload, env, sys.path, here)
            self.obey(command)

        def obey(self, command: bytes) -> None:
            self._nursery.send(*pickle.loads(command))

        def collect(self) -> bytes:
            reports = [self._reports.get()]
            reports += [self._reports.get() for _ in range(self._reports.qsize())]
            return pickle.dumps(reports)

        def close(self) -> None:
            self._nursery.close()
            self._directory.cleanup()

    class Lifeline:
        """Belongs to the caller, and so dies with it."""

        def block(self) -> None:
            threading.Event().wait()

    class Janitor:
        """Outlives a caller that is killed, for just long enough to withdraw its request."""

        def __init__(self, lifeline: Any) -> None:
            me = ray.get_runtime_context().current_actor
            threading.Thread(target=self._watch, args=(lifeline, me), daemon=True).start()

        def _watch(self, lifeline: Any, me: Any) -> None:
            from ray.autoscaler.sdk import request_resources

            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(lifeline.block.options(max_task_retries=-1).remote())
            request_resources(bundles=[])
            ray.kill(me)

    return Host, Lifeline, Janitor
