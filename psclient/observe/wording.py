"""Numbers as they are written in a diagnosis and on the page."""

from __future__ import annotations

from collections.abc import Sequence

_NAMED = 3


def duration(seconds: float) -> str:
    """Returns a time such as "35 s", "4 min" or "2 h 5 min"."""
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"


def counted(count: float, one: str, many: str | None = None) -> str:
    """Returns a count with its noun, such as "1 closure" or "1,200 closures"."""
    return f"{round(count, 2):,.10g} {one if count == 1 else many or one + 's'}"


def first_few(sentences: Sequence[str]) -> str:
    """Puts each of the first few sentences on a line, and says how many more there are."""
    rest = len(sentences) - _NAMED
    return "\n".join([*sentences[:_NAMED], *([f"And {rest:,} more."] if rest > 0 else [])])
