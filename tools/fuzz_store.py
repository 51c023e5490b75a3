"""Fuzzes a store's frame parser, and all that it hands frames to. `make fuzz` runs it.

Usage: fuzz_store.py [LIBFUZZER_FLAG]...
"""

import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

# These come first, since Numba cannot compile what atheris has instrumented.
from psclient.store.kernels import routing, serving  # noqa: F401

with atheris.instrument_imports(include=["psclient.store"]):
    from psclient.store import requests  # noqa: F401
    from psclient.store.frames import Frame, Purpose
    from psclient.tests.store import properties

BETWEEN_FRAMES, BETWEEN_ARRAYS = b"<frame>", b"<array>"


def try_input(data: bytes) -> None:
    """An even first byte begins a raw stream. An odd one begins frames whose sizes add up."""
    if not data or not data[0] % 2:
        properties.check_frames(properties.frames_in(data[1:]))
        return
    frames = []
    for part in filter(None, data[1:].split(BETWEEN_FRAMES)):
        text, *arrays = part[1:].split(BETWEEN_ARRAYS)
        purpose = Purpose((part[0] - 1) % len(Purpose) + 1)
        frames.append(Frame.of(purpose, text, [np.frombuffer(each, np.uint8) for each in arrays]))
    properties.check_frames(frames)


def in_pieces(frame: Frame) -> bytes:
    return bytes([frame.purpose]) + BETWEEN_ARRAYS.join([frame.text, *map(bytes, frame.arrays())])


if __name__ == "__main__":
    samples = properties.sample_frames()
    runs = [*([frame] for frame in samples), samples[:5], samples]
    seeds = [b"\0" + b"".join(frame.buffer.tobytes() for frame in run) for run in runs]
    seeds += [b"\1" + BETWEEN_FRAMES.join(map(in_pieces, run)) for run in runs]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-max_len=12000", "-timeout=60", corpus], try_input)
        atheris.Fuzz()
