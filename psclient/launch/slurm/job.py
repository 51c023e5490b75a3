"""One job that is made of the ranks of a Slurm step.

Rank 0 has the chief, the next ranks have the ps tasks, and the rest have the workers. Each rank
runs its task in a child process, so that it can start the task again and Slurm sees no failure.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import signal
from collections.abc import Iterator, Mapping, Sequence

from absl import logging

from psclient.cluster.gate import tokens
from psclient.cluster.spec import Spec, Task, join_address
from psclient.launch import context
from psclient.launch.process.child_command import ChildCommand, start_server
from psclient.launch.slurm import rendezvous
from psclient.launch.slurm.rendezvous import RankConnection
from psclient.launch.slurm.step import Step

_CHIEF = Task("chief", 0)
_START_SECONDS = 60.0  # for a rank to end its server of the attempt before


@dataclasses.dataclass(frozen=True)
class SlurmJob:
    """The settings of a Slurm job, which every rank reads from its command line.

    Attributes:
        chief_arguments: The arguments of the `psclient` command that is the chief.
        ps: How many of the ranks are ps tasks.
        retries: How many times to try again after the chief has failed, each time with fresh tasks.
        env: Environment variables for this rank's task.
    """

    chief_arguments: Sequence[str]
    ps: int
    retries: int
    env: Mapping[str, str]

    def task_of(self, rank: int) -> Task:
        """Returns the worker or ps of a rank other than 0."""
        return Task("ps", rank - 1) if rank <= self.ps else Task("worker", rank - 1 - self.ps)

    def digest(self) -> str:
        """Returns a short text that is the same in all ranks which agree about the job."""
        shared = json.dumps([self.chief_arguments, self.ps, self.retries])
        return hashlib.sha256(shared.encode()).hexdigest()


class Rank:
    """This process's part in a `SlurmJob`."""

    def __init__(self, step: Step, job: SlurmJob) -> None:
        self._step = step
        self._job = job
        self._child: ChildCommand | None = None
        self._to_rank_0: RankConnection | None = None
        self._terminated = False
        self._variables = {**os.environ, **job.env}
        self._token = tokens.shared(self._variables)

    def run(self) -> int:
        """Plays the part until the job is over, and returns the exit status.

        Only rank 0 reports the chief's failure, so that `srun` exits with the chief's status.
        """
        with contextlib.ExitStack() as cleanup:
            if self._step.rank:
                self._to_rank_0 = rendezvous.join(self._step, self._token, self._job.digest())
                cleanup.callback(self._to_rank_0.close)
                with self._supervising():
                    return self._serve(self._to_rank_0)
            others = rendezvous.gather(self._step, self._token, self._job.digest(), cleanup)
            with self._supervising():
                status = self._make_attempts(others)
            for connection in others.values():
                connection.send(over=True)
            return status

    def _make_attempts(self, others: dict[int, RankConnection]) -> int:
        status, hosts, attempts = 1, rendezvous.hosts_of(others), self._job.retries + 1
        for attempt in range(attempts):
            salt = tokens.new()
            spec = self._start_servers(others, hosts, salt)
            config = {"cluster": spec, "task": {"type": _CHIEF.job, "index": _CHIEF.index}}
            env = {
                **self._task_variables(salt),
                **context.task_variable(context.TaskContext(*_CHIEF, attempt, spec)),
                "TF_CONFIG": json.dumps(config),
            }
            chief = ChildCommand(_CHIEF, self._job.chief_arguments, env, restart=False)
            status = self._adopt(chief).wait()
            if not status or self._terminated:
                break
            logging.warning(
                "Attempt %d of %d failed with status %d.", attempt + 1, attempts, status
            )
        return status

    def _start_servers(
        self, others: dict[int, RankConnection], hosts: dict[int, str], salt: str
    ) -> Spec:
        """Has each rank start a fresh server, and forgets the ranks that have gone."""
        for rank, connection in others.items():
            connection.send(host=hosts[rank], salt=salt)
        spec: Spec = {"ps": {}, "worker": {}}
        for rank, connection in list(others.items()):
            task = self._job.task_of(rank)
            if address := connection.receive(_START_SECONDS).get("address"):
                spec[task.job][task.index] = address
            elif task.job == "ps":
                raise OSError(f"The job cannot go on without rank {rank}, which had {task}.")
            else:
                logging.warning("The job goes on without rank %d, which had %s.", rank, task)
                others.pop(rank).close()
        if not spec["worker"]:
            raise OSError("The job cannot go on, since the ranks of all its workers have ended.")
        return spec

    def _serve(self, to_rank_0: RankConnection) -> int:
        task = self._job.task_of(self._step.rank)
        with rendezvous.reserved_port() as port:
            while "host" in (message := to_rank_0.receive(None)) and not self._terminated:
                if self._child:
                    self._child.kill()
                address = join_address(message["host"], port)
                self._adopt(start_server(task, address, self._task_variables(message["salt"])))
                to_rank_0.send(address=address)
            if self._terminated and self._child:
                self._child.wait()  # a worker finishes its call, and a ps waits for a checkpoint
            elif not message and not self._terminated:
                logging.error("%s stops, since rank 0 has ended before the job was over.", task)
                return 1
        return 0

    def _task_variables(self, salt: str) -> dict[str, str]:
        """Returns a task's variables. Each rank works out the job's token, so none is sent."""
        token = tokens.given(self._variables) or tokens.derive(self._token, "job", salt)
        return tokens.delivered(self._job.env, token)

    def _adopt(self, child: ChildCommand) -> ChildCommand:
        self._child = child
        if self._terminated:
            child.send_signal(signal.SIGTERM)
        return child

    @contextlib.contextmanager
    def _supervising(self) -> Iterator[None]:
        """Passes SIGTERM on to the task during the block, and kills the task at its end."""
        previous = signal.signal(signal.SIGTERM, self._pass_sigterm_on)
        try:
            yield
        finally:
            if self._child:
                self._child.kill()
            signal.signal(signal.SIGTERM, previous)

    def _pass_sigterm_on(self, *_: object) -> None:
        self._terminated = True
        if self._child:
            self._child.send_signal(signal.SIGTERM)
        if self._to_rank_0:
            self._to_rank_0.stop_receiving()
