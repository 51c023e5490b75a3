"""Reading a cluster, and this process's task, from one of TensorFlow's cluster resolvers."""

from __future__ import annotations

import tensorflow as tf

from psclient.cluster.spec import Spec, Task, parse_spec


def read(resolver: tf.distribute.cluster_resolver.ClusterResolver) -> tuple[Spec, Task | None]:
    """Returns the resolver's cluster, which may be incomplete, and its task if it has one."""
    is_slurm = isinstance(resolver, tf.distribute.cluster_resolver.SlurmClusterResolver)
    if is_slurm and not resolver.num_accelerators()["GPU"]:
        raise ValueError(
            "SlurmClusterResolver gives a task an address only if it has a GPU. Make it with "
            "gpus_per_task=1, auto_set_gpu=False, and gpus_per_node= the most tasks on any node."
        )
    spec = parse_spec(resolver.cluster_spec().as_dict(), whole=False)
    # SlurmClusterResolver knows its task only after `cluster_spec`.
    return spec, Task(resolver.task_type, resolver.task_id or 0) if resolver.task_type else None
