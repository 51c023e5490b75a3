"""Each optimizer's arithmetic, for rows and for dense variables. The caller has the table's lock.

Keras moves a row in every step, with or without a gradient, if there is momentum or weight decay.
Here such a row *catches up* when it is next read or written, in a time that does not depend on how
many steps it has missed. Its *stamp* is the table's count of steps, `now`, at its last change.

With no gradient, the moments only shrink by a constant factor. So the row's movement is its own
momentum times a sum that all rows with that stamp share. The `history` has three numbers for each
of the last `period` steps:

0. The logarithm of what weight decay has left of a weight since the first step.
1. The movement since that step, for each unit of momentum. For Ftrl, the sum of the rates so far.
2. For Adam, the same for each unit of momentum over the root of the variance.

The last two stop changing after `window` steps, except through weight decay. Each step also has
`sweep` rows catch up in turn, so that no stamp is older than the history.

To catch up in two hops rounds differently from doing so in one. A full checkpoint holds each row as
it would be at that moment, and its increments go on from there. So the live rows pass through the
same moment: `anchor` is a copy of the table's state and history of then.

Rows of half precision are worked on as float32, and rounded up or down at random. Small changes
then count on average, where rounding to the nearest would drop them all.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from psclient.store import records
from psclient.store.kernels.changes import touch, touch_many
from psclient.store.kernels.lanes import LANES, greater, load, root, store, zero_below
from psclient.store.kernels.native import (
    AHEAD,
    as_type,
    bits_of,
    float64s,
    floats,
    from_bits,
    inlined,
    inner,
    int32s,
    int64s,
    kernel,
    mix,
    pasted,
    prefetch,
    prefetch_row,
    size_of,
    table_at,
    uint16s,
    uint32s,
)
from psclient.store.specs import (
    ADAGRAD,
    ADAM,
    AMSGRAD,
    CENTERED,
    CENTERED_MOMENTUM,
    COUNT,
    DECAY,
    DECAYS,
    DENSE_CUT,
    FTRL,
    LAZY,
    MOMENTUM,
    MOMENTUM_RULES,
    OWN,
    OWN_COUNT,
    RATE,
    RMS_MOMENTUM,
    RMS_RULES,
    ROWWISE,
    SGD,
)

_TINY = 1e-30  # a moment below this becomes 0, since a processor is slow with subnormal numbers
_NEGLIGIBLE = 1e-8  # what is left of a row's momentum at the end of the window


@inlined
def _open(table: Any, first: int, count: int, scratch: int, like: Any) -> Any:
    """Returns some adjacent values to work on. Those of half precision are a copy in `scratch`."""
    if table.encoding <= records.FLOAT64:
        return floats(table.values + first * size_of(like), like)
    _widen(table, first, count, floats(scratch, like))
    return floats(scratch, like)


@inner
def _widen(table: Any, first: int, count: int, values: Any) -> None:
    halves = uint16s(table.values + 2 * first)
    for j in range(count):
        half = np.int64(halves[j])
        if table.encoding == records.BFLOAT16:
            values[j] = from_bits(np.uint32(half << 16))
            continue
        size = half & 0x7FFF
        bias = 0x70000000 if size >= 0x7C00 else 0x38000000
        value = from_bits(np.uint32((size << 13) + bias)) if size >= 0x400 else size * 2.0**-24
        values[j] = -value if half & 0x8000 else value


@inlined
def _close(table: Any, first: int, count: int, values: Any, seed: int) -> None:
    """Stores what `_open` has copied. The same values and `seed` are rounded in the same way."""
    if table.encoding > records.FLOAT64:
        _round(table, first, count, values, seed)


@inner
def _round(table: Any, first: int, count: int, values: Any, seed: int) -> None:
    halves = uint16s(table.values + 2 * first)
    for j in range(count):
        value = np.float32(values[j])
        bits = np.int64(bits_of(value))
        noise = np.int64(mix(seed + j + (bits << 31)) >> np.uint64(48))
        if value != value:
            halves[j] = 0x7FFF
        elif table.encoding == records.BFLOAT16:
            halves[j] = (bits + noise) >> 16
        elif abs(value) < 2.0**-14:
            halves[j] = (bits >> 16 & 0x8000) | np.int64(abs(value) * 2.0**24 + noise * 2.0**-16)
        else:
            size = int(((bits & 0x7FFFFFFF) - 0x38000000 + (noise >> 3)) >> 13)
            halves[j] = (bits >> 16 & 0x8000) | min(size, 0x7C00)


@inner
def _flushed(value: Any) -> Any:
    return as_type(0, value) if abs(value) < as_type(_TINY, value) else value


@inner
def _root(total: Any, power: Any) -> Any:
    return np.sqrt(total) if power == -0.5 else total**-power


@inner
def _step_of_ftrl(own: Any, rate: Any, count: int, w: Any, state: Any) -> None:
    a, b, _, g, squares, has_squares = state
    power, limit = as_type(own[0], rate), as_type(own[1], rate)
    shrinkage, floor = as_type(2 * own[3], rate), as_type(2 * own[2] + own[4] / rate, rate)
    for j in range(count):
        before = _root(a[j], power)
        a[j] += squares[j] if has_squares else g[j] * g[j]
        after = _root(a[j], power)
        b[j] += g[j] + (shrinkage - (after - before) / rate) * w[j]
        w[j] = (min(max(b[j], -limit), limit) - b[j]) / (after / rate + floor)


@inlined
def _keep(slot: Any, j: int, count: int, moment: Any) -> Any:
    """Stores some lanes of a moment, and returns them as they were stored."""
    kept = zero_below(moment, _TINY)
    store(slot, j, count, kept)
    return kept


@inlined
def _step(rule: int, own: Any, rate: Any, shrink: Any, count: int, w: Any, state: Any) -> None:
    """Applies one gradient to `count` weights. `state` has the slots and the gradient."""
    a, b, c, gradient, squares, has_squares = state
    for j in range(0, count if shrink else 0, LANES):
        store(w, j, count, load(w, j, count) - load(w, j, count) * shrink)
    if rule == FTRL:
        _step_of_ftrl(own, rate, count, w, state)
        return
    if rule == ROWWISE:
        total = as_type(0, rate)
        for j in range(count):
            total += gradient[j] * gradient[j]
        a[0] += total / as_type(count, rate)
        rate /= np.sqrt(a[0] + as_type(own[0], rate))
    for j in range(0, count, LANES):
        g = load(gradient, j, count)
        square, change = load(squares, j, count) if has_squares else g * g, rate * g
        if rule == ADAGRAD:
            sums = load(a, j, count) + square
            store(a, j, count, sums)
            change = change / root(sums + own[0])
        elif rule == ADAM or rule == AMSGRAD:
            mean, variance = load(a, j, count), load(b, j, count)
            mean = _keep(a, j, count, mean + (g - mean) * (1 - own[0]))
            variance = _keep(b, j, count, variance + (square - variance) * (1 - own[1]))
            if rule == AMSGRAD:
                variance = greater(load(c, j, count), variance)
                store(c, j, count, variance)
            change = mean * rate / (root(variance) + own[2])
        elif rule == MOMENTUM:
            velocity = _keep(a, j, count, load(a, j, count) * own[0] - change)
            change = change - velocity * own[0] if own[1] else 0 - velocity
        elif rule != SGD and rule != ROWWISE:
            variance = _keep(a, j, count, load(a, j, count) * own[1] + square * (1 - own[1]))
            if rule == CENTERED or rule == CENTERED_MOMENTUM:
                slot = b if rule == CENTERED else c
                mean = _keep(slot, j, count, load(slot, j, count) * own[1] + g * (1 - own[1]))
                variance = variance - mean * mean
            change = change / root(variance + own[2])
            if rule == RMS_MOMENTUM or rule == CENTERED_MOMENTUM:
                change = _keep(b, j, count, load(b, j, count) * own[0] + change)
        store(w, j, count, load(w, j, count) - change)


@inlined
def prefetch_state(table: Any, rule: int, slots: Any, place: int, like: Any) -> None:
    """Asks for a row's slots and stamp to be brought into the cache."""
    size = size_of(like) * (1 if rule == ROWWISE else table.width)
    for n in range(3):
        if slots[n]:
            prefetch_row(slots[n] + place * size, size)
    if table.rule:
        prefetch(table.stamps + 4 * place)


@inlined
def _age(table: Any, place: int) -> int:
    """Returns how many steps a row has missed. Its stamp may be of a later step than `now`."""
    age = (table.now - uint32s(table.stamps)[place]) & 0xFFFFFFFF
    return age if age < table.period else 0


@inlined
def _is_at_rest(table: Any, place: int, age: int, like: Any) -> bool:
    """Returns whether a row has no moments and has missed no decay, so that it stays as it is."""
    history, mask = float64s(table.history), table.period - 1
    if table.rule == FTRL:
        return False
    if history[3 * (table.now & mask)] != history[3 * ((table.now - age) & mask)]:
        return False
    for n in range(3 if table.rule in MOMENTUM_RULES or table.rule in RMS_RULES else 0):
        slot = floats(table.slots[n] + place * table.width * size_of(like), like)
        for j in range(table.width if table.slots[n] else 0):
            if slot[j]:
                return False
    return True


@pasted
def catch_up(table: Any, place: int, scratch: int, like: Any) -> None:
    """Takes one row through the steps that it has missed."""
    if _age(table, place):
        if table.anchor:
            _hop(table, table_at(table.anchor), place, scratch, like)
        _hop(table, table, place, scratch, like)


@inner
def _hop(table: Any, then: Any, place: int, scratch: int, like: Any) -> None:
    """Takes a row to the moment of `then`, which is its table or that table's anchor."""
    age = _age(then, place)
    if age:
        if not _is_at_rest(then, place, age, like):
            touch(table, place)
            _advance(then, place, age, scratch, like)
        uint32s(table.stamps)[place] = then.now


@inlined
def _own_numbers(table: Any) -> Any:
    return float64s(np.int64(table.numbers.ctypes.data) + 8 * OWN)


@inlined
def _powers(first: float, second: float, exponent: int) -> tuple[float, float]:
    """Returns a power of two numbers. By squaring, that is several times as fast as `pow`."""
    one = other = 1.0
    while exponent:
        one, other = one * (first if exponent & 1 else 1), other * (second if exponent & 1 else 1)
        first, second, exponent = first * first, second * second, exponent >> 1
    return _flushed(one), _flushed(other)


@inlined
def _advance(table: Any, place: int, age: int, scratch: int, like: Any) -> None:
    history, mask = float64s(table.history), table.period - 1
    rule, own, count = table.rule, _own_numbers(table), table.width
    now, then = 3 * (table.now & mask), 3 * ((table.now - age) & mask)
    decay, at = history[now] - history[then], place * count * size_of(like)
    w = _open(table, place * count, count, scratch, like)
    a, b = floats(table.slots[0] + at, like), floats(table.slots[1] + at, like)
    if rule == FTRL:
        # A weight follows from its slots. With shrinkage, each step draws `linear` towards L1.
        shrinkage, rate = 2 * own[3] * math.exp(decay / age), table.numbers[RATE]
        mean_rate = (history[now + 1] - history[then + 1]) / age
        for j in range(count):
            size, linear = _root(a[j], as_type(own[0], like)) + own[4], b[j] + shrinkage * w[j]
            clipped = min(max(linear, -own[1]), own[1])
            if shrinkage and age > 1:
                left = max(0.0, 1 - shrinkage / (size / mean_rate + 2 * own[2]))
                linear = clipped + (linear - clipped) * math.pow(left, age - 1.0)
            b[j], w[j] = linear, (clipped - linear) / (size / rate + 2 * own[2])
        _close(table, place * count, count, w, table.now << 10)
        return
    shrink, late = -math.expm1(decay) if decay else 0.0, 1.0
    if decay and age > table.window:
        late = math.exp(history[now] - history[3 * ((table.now - age + table.window) & mask)])
    plain, rooted = as_type(history[then + 1] * late, like), history[then + 2] * late
    (first, second), c = _powers(own[0], own[1], age), floats(table.slots[2] + at, like)
    for j in range(0, count, LANES):
        weight = load(w, j, count)
        if decay:
            weight = weight - weight * shrink
        if rule == ADAM or rule == AMSGRAD:
            # This is exact for one step, and where the variance is far above or below epsilon.
            mean, variance = load(a, j, count), load(c if rule == AMSGRAD else b, j, count)
            ratio = plain / rooted if rooted else 1
            weight = weight - mean * plain / (root(variance) * ratio + own[2])
            _keep(a, j, count, mean * first)
            _keep(b, j, count, load(b, j, count) * second)
        elif rule in MOMENTUM_RULES:
            velocity = a if rule == MOMENTUM else b
            weight = weight + load(velocity, j, count) * plain
            _keep(velocity, j, count, load(velocity, j, count) * first)
        if rule in RMS_RULES:
            _keep(a, j, count, load(a, j, count) * second)
            if rule == CENTERED or rule == CENTERED_MOMENTUM:
                slot = b if rule == CENTERED else c
                _keep(slot, j, count, load(slot, j, count) * second)
        store(w, j, count, weight)
    _close(table, place * count, count, w, table.now << 10)


@inner
def settle_all(table: Any, scratch: int, like: Any) -> None:
    """Has every row catch up."""
    if table.rule and table.settled != table.now:
        for place in range(table.taken):
            catch_up(table, place, scratch, like)
        table.settled = table.now


@pasted
def _follow(table: Any, rule: int, task: Any, own: Any, scratch: int, like: Any) -> None:
    """Makes a rule, or none, the one by which rows catch up. They first finish with any other."""
    is_same = rule == table.rule
    for n in range(OWN_COUNT):
        is_same &= own[n] == table.numbers[OWN + n] and task.slots[n % 3] == table.slots[n % 3]
    if is_same or not (rule or table.rule):
        return
    settle_all(table, scratch, like)
    table.rule, table.settled, table.followed_at, table.anchor = rule, table.now, table.now, 0
    for n in range(OWN_COUNT):
        table.numbers[OWN + n], table.slots[n % 3] = own[n], task.slots[n % 3]
    if not rule:
        return
    for place in range(table.taken if table.is_dynamic else 0):  # some came while there was no rule
        uint32s(table.stamps)[place] = table.now
    history, now = float64s(table.history), 3 * (table.now & (table.period - 1))
    history[now + 1] = history[now + 2] = 0
    fade = own[0] / math.sqrt(own[1]) if rule == ADAM else own[0]
    table.window, table.sweep = 0, -(-table.rows // (table.period - 4))
    if rule in MOMENTUM_RULES:
        table.window = 1
        if 0 < fade < 1:
            table.window = (
                np.int64(min(math.log(_NEGLIGIBLE) / math.log(fade), table.period - 4)) + 1
            )
        elif fade:  # the movement does not die away, so no row may miss two steps
            table.sweep = table.rows


@pasted
def _end_step(table: Any, rate: float, shrink: float, scratch: int, like: Any) -> None:
    """Adds a step to the history, and has the next rows in turn catch up."""
    history, mask, own = float64s(table.history), table.period - 1, _own_numbers(table)
    last, now, kept = 3 * (table.now & mask), 3 * ((table.now + 1) & mask), max(1 - shrink, _TINY)
    table.now += 1
    table.numbers[RATE] = rate
    if table.anchor and table.now - table_at(table.anchor).now > table.period:
        table.anchor = 0  # every row has passed it
    history[now], history[now + 2] = history[last] + math.log(kept), 0
    history[now + 1] = history[last + 1] + rate if table.rule == FTRL else 0
    plain = rooted = (own[0] if own[1] else 1.0) if table.rule == MOMENTUM else rate
    if table.rule in RMS_RULES:  # its velocity has the rate in it, and is subtracted
        plain = rooted = -1.0
    fade = own[0] / math.sqrt(max(own[1], _TINY)) if table.rule == ADAM else own[0]
    for age in range(1, table.window + 1):
        then, plain, rooted = 3 * ((table.now - age) & mask), plain * own[0], rooted * fade
        history[then + 1] = history[then + 1] * kept + plain
        history[then + 2] = history[then + 2] * kept + rooted
    for _ in range(min(table.sweep, table.taken)):
        table.cursor = table.cursor + 1 if table.cursor + 1 < table.taken else 0
        catch_up(table, table.cursor, scratch, like)


@inner
def update(table: Any, task: Any, arrays: Any, count: int, found: int, like: Any) -> None:
    """Applies a gradient to the rows at the `count` places in `found`, or to all if `count` is -1.

    `arrays` has the addresses of the numbers, the gradient, the squares, the sightings, and of
    scratch memory for a row and for `records.RUN` values.
    """
    numbers, own = float64s(arrays[0]), float64s(arrays[0] + 8 * OWN)
    _, sums, squares, counts, scratch = arrays
    rule, rate, width, size = task.rule, numbers[RATE], table.width, size_of(like)
    if count < 0:
        rate *= 1 - numbers[DENSE_CUT]
    shrink = rate * numbers[DECAY] if task.flags & DECAYS else 0.0
    if rule == ADAM or rule == AMSGRAD:
        rate *= math.sqrt(1 - math.pow(own[1], numbers[COUNT])) / (
            1 - math.pow(own[0], numbers[COUNT])
        )
    moves_all = task.flags & DECAYS or not (rule == SGD or rule == ADAGRAD or rule == ROWWISE)
    follows = count >= 0 and moves_all and not task.flags & LAZY
    _follow(table, rule if follows else 0, task, own, scratch, like)
    total, run = table.rows * width, width if count >= 0 or rule == ROWWISE else records.RUN
    places, slots = int64s(found), task.slots
    touch_many(table, count, found)
    row_bytes = width * (size if table.encoding <= records.FLOAT64 else 2)
    for i in range(-AHEAD, count if count >= 0 else -(-total // max(run, 1))):
        if 0 <= i + AHEAD < count and places[i + AHEAD] >= 0:
            prefetch_row(table.values + places[i + AHEAD] * row_bytes, row_bytes)
            prefetch_state(table, rule, slots, places[i + AHEAD], like)
        if i < 0:
            continue
        place = places[i] if count >= 0 else i
        has_squares = counts != 0 and int32s(counts)[i] > 1
        if place >= 0:
            if follows:
                catch_up(table, place, scratch, like)
                uint32s(table.stamps)[place] = table.now + 1
            first = place * run
            length, at = min(run, total - first), (place if rule == ROWWISE else first) * size
            w = _open(table, first, length, scratch, like)
            state = (
                floats(slots[0] + at, like),
                floats(slots[1] + at, like),
                floats(slots[2] + at, like),
                floats(sums + i * run * size, like),
                floats(squares, like),
                has_squares,
            )
            _step(rule, own, as_type(rate, like), as_type(shrink, like), length, w, state)
            _close(table, first, length, w, table.random)
            table.random += length
        squares += has_squares * width * size
    if follows:
        _end_step(table, rate, shrink, scratch, like)


@kernel
def settle(address: int, found: int, count: int, scratch: int, like: Any) -> None:
    """Has the rows at the `count` places in `found` catch up, or all if `count` is -1."""
    if count < 0:
        settle_all(table_at(address), scratch, like)
    for i in range(count):
        catch_up(table_at(address), int64s(found)[i], scratch, like)
