"""What a stored variable is, what a step can ask of it, and how a request fails."""

from __future__ import annotations

import enum
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes  # noqa: F401  # it tells NumPy what "bfloat16" means
import numpy as np

FLOAT_TYPES = ("float32", "float64", "float16", "bfloat16")
"""The types that the optimizer rules can train."""
DTYPES = {
    name: np.dtype(name)
    for name in (
        *FLOAT_TYPES,
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *("bool", "complex64", "complex128"),
    )
}
"""The types that can be stored, by name."""

# A row of a dynamic table has an *entry*: its id, and a *mark*. The high bits of a mark are the
# step in which the id was last used. Its low bits are how often the id has been seen, or else
# `ADMITTED`. A free row has a mark of 0. Checkpoints hold marks, so their meaning must stay.
STEP_SHIFT = 22
LOW_BITS = (1 << STEP_SHIFT) - 1
ADMITTED = 1 << 21
MOST_SIGHTINGS = (1 << 20) - 1
NEVER = 1 << 40
"""The `expire_after` of a table whose rows do not expire."""
SAMPLE_ROWS = 1021
"""How many rows of initial values a dynamic table keeps. It is a prime."""
BUCKET_BITS = 16
"""The ids of a dynamic table are hashed into two to the power of this many *buckets*."""


class RefusedError(ValueError):
    """A request is wrong, or is past a limit."""


class UnreachableError(ConnectionError):
    """A store does not answer, has lost a variable, or no longer admits this caller."""


class VariableSpec(NamedTuple):
    """A stored variable as its callers know it.

    Attributes:
        number: That of its first part, which the others follow. It outlasts a restart of a ps.
        tasks: The index of each part's ps.
        sizes: How many rows each part has, or how many buckets if it `is_dynamic`.
        is_dynamic: Whether its rows are found by id. Its first dimension is then its capacity.
    """

    number: int
    name: str
    shape: Sequence[int]
    dtype: str
    tasks: Sequence[int]
    sizes: Sequence[int]
    is_dynamic: bool = False

    @property
    def rows(self) -> int:
        """Its first dimension. A scalar has one row."""
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        """The number of elements in a row."""
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.width * DTYPES[self.dtype].itemsize


class Kind(enum.IntEnum):
    """What an access does. The comments list its operands."""

    READ = 0
    LOOK_UP = 1  # ids
    SET = 2  # value
    ADD = 3  # change
    SCALE = 4  # a, b: the value v becomes a * v + b
    MAXIMUM = 5  # a, b: it becomes maximum(a * v, b)
    MINIMUM = 6  # a, b
    SWAP = 7  # old, new: each element that is still `old` becomes `new`
    SET_ROWS = 8  # ids, values
    ADD_ROWS = 9  # ids, changes
    NUMBERS = 10  # the `NUMBER_COUNT` settings of the updates that follow
    UPDATE = 11  # gradient
    UPDATE_ROWS = 12  # ids, gradients

    @property
    def operand_count(self) -> int:
        if self is Kind.READ:
            return 0
        return 1 if self in (Kind.LOOK_UP, Kind.SET, Kind.ADD, Kind.NUMBERS, Kind.UPDATE) else 2

    @property
    def is_pull(self) -> bool:
        return self <= Kind.LOOK_UP


# The kinds whose arrays have one layout, on which both ends must agree.
BY_ROWS = Kind.LOOK_UP, Kind.UPDATE_ROWS
SCATTERS = Kind.SET_ROWS, Kind.ADD_ROWS
WITH_FACTOR = Kind.SCALE, Kind.MAXIMUM, Kind.MINIMUM

# The rule of an update. Each comment lists its slots, and then its own settings.
SGD = 1
MOMENTUM = 2  # velocity; momentum, Nesterov
ADAGRAD = 3  # accumulator; epsilon
ROWWISE = 4  # an accumulator of one number for each row; epsilon
ADAM = 5  # mean, variance; beta 1, beta 2, epsilon
AMSGRAD = 6  # as Adam, and the greatest variance
FTRL = 7  # accumulator, linear; power, L1, L2, L2 shrinkage, beta
RMSPROP = 8  # mean square; momentum, rho, epsilon
CENTERED = 9  # as RMSprop, and the mean
RMS_MOMENTUM = 10  # as RMSprop, and the velocity
CENTERED_MOMENTUM = 11  # as RMSprop, the velocity and the mean
RMS_RULES = RMSPROP, CENTERED, RMS_MOMENTUM, CENTERED_MOMENTUM
MOMENTUM_RULES = MOMENTUM, ADAM, AMSGRAD, RMS_MOMENTUM, CENTERED_MOMENTUM
SLOT_COUNTS = {SGD: 0, MOMENTUM: 1, ADAGRAD: 1, ROWWISE: 1, ADAM: 2, AMSGRAD: 3, FTRL: 2}
SLOT_COUNTS |= {RMSPROP: 1, CENTERED: 2, RMS_MOMENTUM: 2, CENTERED_MOMENTUM: 3}
SQUARING_RULES = (ADAGRAD, ADAM, AMSGRAD, FTRL, *RMS_RULES)
"""For these, Keras squares a sparse gradient before it sums the entries of a repeated id."""
NAMES_WITH_RULES = "SGD, Adagrad, RowwiseAdagrad, RMSprop, Adam, AdamW and Ftrl"
"""The optimizers that have a rule, for messages."""

# The places of the float64 numbers of an update. The rule's own settings begin at `OWN`.
RATE, DECAY, COUNT, OWN = range(4)
OWN_COUNT = 5
# The rest are for `rounds.py`: the rows of the step's batch, how many updates the step has made
# before, and the share of the rate that an update of a whole variable goes without.
BATCH_SIZE, TURN, DENSE_CUT, NUMBER_COUNT = range(OWN + OWN_COUNT, OWN + OWN_COUNT + 4)

# The flags of an access.
ADMITS = 1  # it counts as a use of its ids in a dynamic table, and gives new ones a row
BEGINS_STEP = 2  # it is the first such use in a step
DECAYS = 4  # weight decay applies
LAZY = 8  # rows that have no gradient stay as they are


class Access(NamedTuple):
    """One read or write of one variable. `Kind.NUMBERS` names that of the first update after it.

    Attributes:
        slots: The number of each of the rule's slots, which are split as the variable is.
        wraps: Whether a negative id counts from the end of the table.
        columns: Where its rows or gradients lie, if they are some columns of a *joined* matrix: the
            number of that, its first column there, and all the matrix's columns. It then has no
            result or gradient of its own. The joined matrices follow a program's others.
    """

    kind: Kind
    variable: VariableSpec
    flags: int = 0
    rule: int = 0
    slots: Sequence[int] = ()
    wraps: bool = False
    columns: Sequence[int] = ()


def encode(accesses: Sequence[Access]) -> bytes:
    """Returns a *program*: some accesses, which are all pulls or all pushes, as text."""
    return json.dumps(accesses, separators=(",", ":")).encode()


def decode(program: bytes) -> list[Access]:
    return [
        Access(Kind(kind), VariableSpec(*variable), *others)
        for kind, variable, *others in json.loads(program)
    ]


def working_dtype(dtype: str) -> str:
    """Returns the type of the gradients and slots of a variable. Half precision is too coarse."""
    return "float64" if dtype == "float64" else "float32"
