"""Two PyTorch tasks that add up a tensor. This one file both starts the job and is its module."""

from __future__ import annotations

import argparse
import os

import psclient


def be_a_task() -> None:
    import torch
    import torch.distributed

    torch.distributed.init_process_group("gloo")  # reads RANK, WORLD_SIZE and the master's address
    task = psclient.current_task()
    total = torch.tensor([10.0**task.index])
    torch.distributed.all_reduce(total)
    print(f"Rank {task.rank} of {len(task.spec['worker'])} has the sum {total.item():g}.")
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", choices=["local", "ray", "yarn"], default="local")
    parser.add_argument("--python", help="an interpreter that has PyTorch, if this one has not")
    options = parser.parse_args()
    psclient.run(
        tasks={"worker": 2}, task_module=__file__, on=options.on, environment=options.python
    )


if __name__ == "__main__":
    be_a_task() if "RANK" in os.environ else main()
