"""The loop of `predict_to_parquet`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from psclient.client import Client, internals_of
from psclient.data.sharded import ShardedDataset, dataset_internals
from psclient.data.writers.part_files import PartFiles
from psclient.data.writers.part_work import PartWork
from psclient.data.writers.row_ops import PART_SPEC
from psclient.keras.recoveries import Recoveries
from psclient.keras.scoring_data import datasets_of
from psclient.keras.scoring_step import ScoringStep
from psclient.serving.output_folder import OutputFolder


def score(
    client: Client,
    step_for: Callable[[str | None], ScoringStep],
    data: Any,
    folder: str | os.PathLike[str],
    batch_size: int | None,
) -> int:
    """Has the workers fill a folder, and returns its rows. `step_for` takes the target's name."""
    internals = internals_of(client)
    for member in internals.membership.of_job("worker"):
        if (channel := member.channel) and channel.exchange.is_plain:
            raise ValueError(
                f"predict_to_parquet runs Python on the workers, and {member} is a plain "
                "tf.distribute.Server. Start each worker with psclient.serve instead."
            )
    label = dataset_internals(data).layouts.label if isinstance(data, ShardedDataset) else None
    step = step_for(label if isinstance(label, str) else None).score
    with contextlib.closing(datasets_of(client, data, batch_size)) as datasets:
        if not (first := next(datasets, None)):
            raise ValueError("The data has no batches.")
        internals.epochs.traced_step(step, first.reader.opener(0).element_spec, PART_SPEC)
        with OutputFolder(folder) as output:
            files = PartFiles(output.path, output.scratch)
            run = _SameWeights(client, files).run
            for number, dataset in enumerate(itertools.chain([first], datasets)):
                adapt = functools.partial(PartWork, files, number, dataset.epoch_state)
                run(internals.epochs.run_as, adapt, step, dataset, PART_SPEC)
            if not files.written:
                raise ValueError("The data has no batches.")
            output.commit(run(files.with_one_schema, internals.epochs))
    return sum(file.rows for file in files.written.values())


class _SameWeights:
    """Carries work through the failures of ps tasks, with the weights of when it was made.

    It saves those first. So a recovery changes no weight, and the files that are whole can stay.
    """

    def __init__(self, client: Client, files: PartFiles) -> None:
        checkpoints = internals_of(client).checkpoints
        checkpoints.saver.save_all()
        self._saved_at = {each: each.saved_at for each in checkpoints.by_directory.values()}
        self._recoveries, self._files = Recoveries(client), files

    def run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Returns what `work` returns, and calls it again after each recovery."""
        while True:
            before = len(self._files.written)
            try:
                with contextlib.closing(self._files):
                    result = work(*arguments)
                self._check_weights()
                return result
            except tf.errors.OpError as error:
                if len(self._files.written) > before:
                    self._recoveries.note_progress()
                self._recoveries.recover_from(error)
                self._check_weights()

    def _check_weights(self) -> None:
        for objects, saved_at in self._saved_at.items():
            if objects.saved_at < saved_at:
                raise RuntimeError(
                    f"The weights have gone back to an earlier checkpoint in "
                    f"{objects.directory.path} than the rows so far were scored with. Restore the "
                    "ones that you want, and call predict_to_parquet again."
                )
