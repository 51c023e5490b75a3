"""Fuzzes the code that reads a caller's bytes before it is admitted. `make fuzz` runs it.

Usage: fuzz_gate.py [LIBFUZZER_FLAG]...
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["psclient.cluster.gate", "psclient.launch.slurm.rank_check", "ipaddress"]
):
    from psclient.cluster.gate import greeting
    from psclient.launch.slurm import rank_check
    from psclient.tests import knocks
    from psclient.tests.gate import properties

SEEDS = [
    knocks.grpc_call(properties.PROOF),
    knocks.grpc_call(knocks.WRONG_PROOF),
    knocks.PREFACE + knocks.frame(0, payload=bytes(65_400)) + knocks.request(properties.PROOF),
    greeting.invitation([properties.PROOF], ["10.0.0.1", "::ffff:10.0.0.2", "fe80::1%eth0"]),
    greeting.to_store([properties.PROOF]),
    rank_check.encode(step="1.0", rank=1, challenge="a") + rank_check.encode(proof="b"),
]


def try_input(data: bytes) -> None:
    """The first byte says how the others are split."""
    if data:
        piece_size = max(data[0] + 1, len(data) // 300)
        properties.check_greeting(data[1:], piece_size)
        properties.check_rank(data[1:], piece_size)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(b"\0" + seed)
        atheris.Setup([*sys.argv, "-max_len=70000", corpus], try_input)
        atheris.Fuzz()
