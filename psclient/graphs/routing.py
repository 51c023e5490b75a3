"""Works out which task runs each node, and which transfers can travel together.

TensorFlow makes one round trip for every tensor or ordering that passes between two tasks, and
round trips are most of the cost of a step. So the worker and the other tasks take turns. A node's
*stage* is the first turn of its task that follows every such hop on the way to it. What one task
makes in one stage depends on nothing of a later stage, so all of it that another task needs can go
as one parcel, with no risk of a cycle.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.graphs.dataflow import Dataflow, Node, Value
from psclient.rpc import tensors

Location = Task | None
"""A ps task or the client, or `None` for whichever worker runs the graph."""

# A larger tensor goes by itself: copying it into a parcel would cost more than its own round trip.
_PARCEL_ITEM_BYTES = 1 << 18
_USUAL_SIZE = 64  # a guess at a dimension that is unknown, which is mostly the batch


@dataclass
class Parcel:
    """Tensors, and the news that some nodes have run, going from one place to another."""

    origin: Location
    destination: Location
    values: dict[Value, None] = field(default_factory=dict)
    news: dict[Node, None] = field(default_factory=dict)


class Routes:
    """The plan for one dataflow whose resource inputs live at `homes`.

    Attributes:
        location: Where each node runs. TensorFlow decides that, so a wrong guess only costs speed.
        stages: For each stage, its nodes in order and the parcels that leave after them.
    """

    def __init__(self, flow: Dataflow, homes: Sequence[Location]) -> None:
        nodes = flow.nodes()
        self.location: dict[Node, Location] = dict(zip(flow.parameters, homes, strict=True))
        for node in nodes:
            if node.kind != "Parameter":
                self.location[node] = self._place_of(node)
        # A dense model starts by reading from the ps, and an embedding by sending it some ids.
        plans = (self._plan(nodes, worker_turn) for worker_turn in (0, 1))
        self.stages = min(plans, key=lambda plan: sum(len(parcels) for _, parcels in plan))

    def traffic(self) -> dict[Task, int]:
        """About how many bytes pass between the worker and each other task."""
        crossings = {
            (value, self.location[value.node] or here)
            for node, here in self.location.items()
            for value in node.inputs
            if self._crosses(value.node, here) and value.spec.dtype not in tensors.OPAQUE
        }
        moved: defaultdict[Task, int] = defaultdict(int)
        for value, task in crossings:
            shape = value.spec.shape
            dims = [_USUAL_SIZE if size is None else size for size in (shape if shape.rank else ())]
            moved[task] += math.prod(dims) * value.spec.dtype.size  # type: ignore[index]
        return moved

    def _plan(self, nodes: list[Node], worker_turn: int) -> list[tuple[list[Node], list[Parcel]]]:
        """The worker has the even stages or the odd ones, and the other tasks have the rest."""
        stage: dict[Node, int] = {}
        by_stage: defaultdict[int, list[Node]] = defaultdict(list)
        parcels: defaultdict[int, dict[tuple[Location, Location], Parcel]] = defaultdict(dict)

        def parcel(sender: Node, destination: Location) -> Parcel:
            route = self.location[sender], destination
            return parcels[stage[sender]].setdefault(route, Parcel(*route))

        # A parcel waits for all that it holds. If one of those can block, that may be a deadlock.
        bundle = not any(node.kind == "MutexLock" or "Dequeue" in node.kind for node in nodes)
        for node in nodes:
            here = self.location[node]
            earliest = max(
                (stage[n] + (self.location[n] != here) for n in node.before if not _anywhere(n)),
                default=0,
            )
            stage[node] = earliest + (earliest + worker_turn + (here is not None)) % 2
            if node.kind != "Parameter":
                by_stage[stage[node]].append(node)
            for value in node.inputs if bundle else ():
                if self._crosses(value.node, here) and _fits_parcel(value.spec):
                    parcel(value.node, here).values[value] = None
            for control in node.controls if bundle else ():
                if self._crosses(control, here):
                    parcel(control, here).news[control] = None
        return [(by_stage[n], [*parcels[n].values()]) for n in range(max(stage.values()) + 1)]

    def _crosses(self, node: Node, destination: Location) -> bool:
        return not _anywhere(node) and self.location[node] != destination

    def _place_of(self, node: Node) -> Location:
        for value in node.inputs:
            if value.spec.dtype == tf.resource:
                # The ops of a body are placed one by one.
                return None if node.functions else self.location[value.node]
        return location_of_device(node.device)


def location_of_device(device: str) -> Location:
    task = tensors.task_of(device) if "/job:" in device else None
    return None if task is None or task.job == "worker" else task


def _anywhere(node: Node) -> bool:
    """Constants are made afresh in each place that needs them."""
    return node.given and node.kind == "Const"


def _fits_parcel(spec: tf.TensorSpec) -> bool:
    if spec.dtype not in tensors.SERIALIZABLE:
        return False
    return (spec.shape.num_elements() or 0) * spec.dtype.size <= _PARCEL_ITEM_BYTES
