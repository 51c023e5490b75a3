"""One rank of the click model on TorchRec, or FBGEMM's fused kernel alone.

It runs in an environment that has those and no TensorFlow. Its argument is a rank and a folder,
which has the job that `torchrec_peer.py` wrote. It prints an empty line when it has warmed up, and
then runs an epoch and prints another for each line that it reads.
"""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fused
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import distributed, nn
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

_CPU = torch.device("cpu")
_RATE, _EPSILON, _ACCUMULATOR = 0.01, 1e-7, 0.1  # as the other side's Adagrad has them
_ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": _RATE, "eps": _EPSILON}


def _times_transposed(left: Any, right: Any, bias: Any = None, activation: str = "none") -> Any:
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, activation, [], "")


class _ReluOnOneDnn(torch.autograd.Function):
    """A dense layer on oneDNN, which TensorFlow uses. PyTorch's MKL is far slower on AMD."""

    @staticmethod
    def forward(context: Any, inputs: Any, weights: Any, bias: Any) -> Any:
        outputs = _times_transposed(inputs, weights, bias, "relu")
        context.save_for_backward(inputs, weights, outputs)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        inputs, weights, outputs = context.saved_tensors
        passed = torch.ops.aten.threshold_backward(gradient, outputs, 0)
        of_inputs = _times_transposed(passed, weights.T) if context.needs_input_grad[0] else None
        return of_inputs, _times_transposed(passed.T, inputs.T), passed.sum(0)


class _Dense(nn.Linear):
    def forward(self, inputs: Any) -> Any:
        return _ReluOnOneDnn.apply(inputs, self.weight, self.bias)


def _layers(widths: Sequence[int]) -> list[Any]:
    return [_Dense(*pair) for pair in itertools.pairwise(widths)]


class _ClickModel(nn.Module):
    def __init__(self, job: Any, counts: int) -> None:
        super().__init__()
        (bottom, top), width = job["layers"], job["width"]
        tables = [
            torchrec.EmbeddingBagConfig(rows, width, name, feature_names=[name])
            for name, rows in job["tables"].items()
        ]
        self.tables = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.bottom = nn.Sequential(*_layers([counts, *bottom]))
        joined = bottom[-1] + width * len(tables)
        self.top = nn.Sequential(*_layers([joined, *top]), nn.Linear(top[-1], 1))

    def forward(self, counts: Any, ids: Any) -> Any:
        on_the_way = self.tables(ids)  # the ranks exchange rows while the bottom layers run
        return self.top(torch.cat([self.bottom(counts), on_the_way.values()], 1))


def _training_step(job: Any, data: Any, rank: int, folder: Path) -> Callable[[int], object]:
    """Returns a step of the whole model, whose tables are dealt to the ranks by size."""
    ranks, names = job["ranks"], [*job["tables"]]
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=ranks)
    model = _ClickModel(job, data["counts"].shape[-1])
    dense = [*model.bottom.parameters(), *model.top.parameters()]
    sharder = EmbeddingBagCollectionSharder(fused_params={**_ADAGRAD})
    places = {
        name: sharding_plan.table_wise(number % ranks, compute_kernel="fused")
        for number, name in enumerate(sorted(names, key=job["tables"].get))
    }
    sizes = {"local_size": ranks, "world_size": ranks, "device_type": "cpu"}
    plan = sharding_plan.construct_module_sharding_plan(model.tables, places, sharder, **sizes)
    sharded = DistributedModelParallel(
        model, device=_CPU, plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )
    lookups = sharded.module.tables._lookups
    for kernel in (each.emb_module for lookup in lookups for each in lookup._emb_modules):
        kernel.momentum1_host.data.fill_(_ACCUMULATOR)  # which only the fused kernel has
    optimizer = torch.optim.Adagrad(
        dense, _RATE, initial_accumulator_value=_ACCUMULATOR, eps=_EPSILON, fused=True
    )
    offsets = torch.arange(data["ids"].shape[1] + 1)
    lengths = offsets.diff().int()
    ids = [torchrec.KeyedJaggedTensor(names, each, None, lengths, offsets) for each in data["ids"]]

    def step(batch: int) -> None:
        logits = sharded(data["counts"][batch], ids[batch].sync())
        nn.functional.binary_cross_entropy_with_logits(logits, data["labels"][batch]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _kernel_step(job: Any, data: Any) -> Callable[[int], object]:
    """Returns a lookup and an update of all the tables."""
    place = fused.EmbeddingLocation.HOST, fused.ComputeDevice.CPU
    tables = [(rows, job["width"], *place) for rows in job["tables"].values()]
    kernel = fused.SplitTableBatchedEmbeddingBagsCodegen(tables, **_ADAGRAD)
    offsets = torch.arange(data["ids"].shape[1] + 1)
    gradient = torch.rand(data["labels"].shape[1], job["width"] * len(tables))
    return lambda batch: kernel(data["ids"][batch], offsets).backward(gradient)


def main(rank: int, folder: Path) -> None:
    torch.set_flush_denormal(True)  # as TensorFlow does
    job = json.loads((folder / "job.json").read_text())
    data = {name: torch.from_numpy(array) for name, array in np.load(folder / "data.npz").items()}
    step = _training_step(job, data, rank, folder) if job["layers"] else _kernel_step(job, data)
    for _ in itertools.chain([""], sys.stdin):
        for number in range(rank, job["steps"], job["ranks"]):
            step(number % len(data["ids"]))
        print(flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
