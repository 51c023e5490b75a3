"""What differs between engines: how to get one, and how to look for what a job has left."""

import contextlib
import os
import subprocess
import uuid
from pathlib import Path

import psutil

import psclient
from psclient.tests.support import is_running


class Local:
    """Every process of a test's jobs carries `mark` in its environment."""

    name = "local"

    def __init__(self):
        self.mark = uuid.uuid4().hex
        self.options = {"on": self.name, "env": {"PSCLIENT_TEST_MARK": self.mark}}

    @contextlib.contextmanager
    def started(self):
        yield

    def cluster(self, **options):
        return psclient.LocalCluster(**options)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("PSCLIENT_TEST_MARK") == self.mark:
                    found.append(process.pid)
        return [*filter(is_running, found)]

    def shows(self, secret):
        """Whether a text is in any command line, or in what the engine lets others read."""
        commands = (p.info["cmdline"] or () for p in psutil.process_iter(["cmdline"]))
        files = [path for folder in self.folders() for path in Path(folder).rglob("*")]
        for path in files:
            with contextlib.suppress(OSError):
                if (
                    path.is_file()
                    and not path.is_symlink()
                    and secret.encode() in path.read_bytes()
                ):
                    return path
        return any(secret in word for command in commands for word in command)

    def folders(self):
        """Where the engine keeps its logs and its tasks' files."""
        return []

    def leftovers(self):
        return self.processes()

    def ending(self):
        """How the engine recorded the end of the latest job, if it does."""


class Ray(Local):
    name = "ray"

    @contextlib.contextmanager
    def started(self):
        os.environ["RAY_enable_autoscaler_v2"] = "1"  # the first version drops labels
        import ray
        from ray.cluster_utils import Cluster

        node = {
            "num_cpus": 4,
            "memory": 12 << 30,
            "object_store_memory": 150 << 20,
            "node_ip_address": "127.0.0.1",
        }
        head = {"include_dashboard": False, "no_monitor": True, **node}
        nodes = Cluster(initialize_head=True, head_node_args=head)
        try:
            nodes.add_node(**node, num_gpus=2, resources={"ssd": 8}, labels={"rack": "b"})
            nodes.wait_for_nodes()
            os.environ["RAY_ADDRESS"] = nodes.address
            ray.init(log_to_driver=False)
            yield
        finally:
            ray.shutdown()
            nodes.shutdown()

    def cluster(self, **options):
        return psclient.RayCluster(env=self.options["env"], **options)

    def folders(self):
        import ray

        return [ray._private.worker.global_worker.node.get_session_dir_path()]

    def requested(self):
        """The labels of each bundle that the autoscaler has been asked for."""
        from ray.autoscaler.v2.sdk import get_cluster_resource_state
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        state = get_cluster_resource_state(internal_kv_get_gcs_client())
        return [
            {
                label.label_key: [*label.label_values]
                for selector in group.request.label_selectors
                for label in selector.label_constraints
            }
            for constraint in state.cluster_resource_constraints
            for group in constraint.resource_requests
            for _ in range(group.count)
        ]

    def leftovers(self):
        import ray

        actors = [a for a in ray._private.state.actors().values() if a["State"] != "DEAD"]
        return [*self.processes(), *actors, *ray.util.placement_group_table(), *self.requested()]


class Yarn(Local):
    name = "yarn"

    def __init__(self):
        super().__init__()
        self.options.update(orphan_timeout=10, queue="training")

    @contextlib.contextmanager
    def started(self):
        import skein

        with skein.Client(log=False) as self.client:
            yield

    def cluster(self, **options):
        return psclient.YarnCluster(env=self.options["env"], **options)

    def folders(self):
        found = [psutil.Process(pid).environ() for pid in self.processes()]
        return {env[name] for env in found for name in ("LOCAL_DIRS", "LOG_DIRS")}

    def leftovers(self):
        return [*self.processes(), *self.client.get_applications()]

    def ending(self):
        ended = self.client.get_applications(states=["FINISHED", "FAILED", "KILLED"])
        return str(max(ended, key=lambda report: report.id).final_status)


class Slurm(Local):
    """Slurm starts the tasks itself, so it has tests of its own, in `test_slurm.py`."""

    name = "slurm"

    def leftovers(self):
        jobs = subprocess.check_output(["squeue", "--noheader"], text=True)
        return [*self.processes(), *jobs.splitlines()]


RIGS = {rig.name: rig for rig in (Local, Ray, Yarn, Slurm)}
