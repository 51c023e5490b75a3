"""Every program that was written for a release still finds all that it uses.

Each samples/surface-*.json is the public surface of one release, as tools/released_surface.py
printed it. The code may add to a surface, but may not take away from it or change it.
"""

import json
import runpy
from pathlib import Path

import pytest

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools/released_surface.py"))
RELEASES = sorted((Path(__file__).parent / "samples").glob("surface-*.json"))
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
BY_KEYWORD = "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"


def breaks(released, current):
    """Returns a sentence for each way in which `current` would break a user of `released`."""
    found = []
    for name, facts in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        for fact, old in facts.items():
            new = current[name].get(fact)
            if fact == "parameters":
                found += [f"{name}: {text}" for text in parameter_breaks(old, new or [])]
            elif not still_holds(fact, old, new):
                found.append(f"{name}: {fact!r} was {old} and is now {new}")
    return found


def still_holds(fact, old, new):
    if fact == "bases":
        return set(old) <= set(new or ())
    if fact == "choices":
        return new is None or (old is not None and set(old) <= set(new))
    if fact == "required":
        return set(new) <= set(old)
    return old == new


def parameter_breaks(old, new):
    matched = set()
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [parameter[1] for parameter in new]:
                yield f"it no longer takes *{name}"
            continue
        by_position = name is None or kind == "POSITIONAL_ONLY"
        at = position if by_position else next((i for i, p in enumerate(new) if p[0] == name), None)
        if at is None or at >= len(new):
            yield f"parameter {name or position} is gone"
            continue
        matched.add(at)
        _, new_kind, new_default = new[at]
        if kind in POSITIONAL and (at != position or new_kind not in POSITIONAL):
            yield f"parameter {name} is no longer at position {position}"
        if kind in BY_KEYWORD and new_kind not in BY_KEYWORD:
            yield f"parameter {name} is no longer a keyword"
        if default is not None and new_default != default:
            yield f"the default of {name} was {default} and is now {new_default}"
    had_star_args = any(kind == "VAR_POSITIONAL" for _, kind, _ in old)
    for at, (name, kind, default) in enumerate(new):
        if at not in matched and not kind.startswith("VAR_"):
            if default is None:
                yield f"the new parameter {name} is required"
            elif had_star_args and kind in POSITIONAL:
                yield f"the new parameter {name} takes a value that went to *args"


def test_nothing_that_was_released_has_gone_or_changed(client):
    current = TOOL["surface"](client)
    assert RELEASES
    found = [
        f"{path.stem}: {text}"
        for path in RELEASES
        for text in breaks(json.loads(path.read_text()), current)
    ]
    assert not found, "\n".join(found)


def surface_of(source):
    namespace = {"__name__": "psclient.example"}
    exec(source, namespace)
    return dict(TOOL["describe"]("Thing", namespace["Thing"]))


THING = """
class Thing(KeyError):
    def __init__(self, a, b=1, *, c=2, **rest):
        self.size = a
    def close(self): ...
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("c=2", "d=3, c=2", None),
        ("b=1, *, c=2", "b=1, c=2, d=3", None),
        ("a, b", "a=0, b", None),
        ("close(self): ...", "close(self, now=False): ...\n    def open(self): ...", None),
        ("close", "shut", "Thing.close is gone"),
        ("self.size", "self.length", "Thing.size is gone"),
        ("KeyError", "LookupError", "'bases' was"),
        ("b=1", "x=1", "parameter b is gone"),
        ("b=1", "x=0, b=1", "parameter b is no longer at position 1"),
        ("b=1, *", "*, b=1", "parameter b is no longer at position 1"),
        ("a, b", "a, /, b", "parameter a is no longer a keyword"),
        ("c=2", "c=3", "the default of c was 2 and is now 3"),
        ("c=2", "c", "the default of c was 2"),
        ("c=2", "c=2, d", "the new parameter d is required"),
        (", **rest", "", "no longer takes *rest"),
    ],
)
def test_an_addition_passes_and_a_break_is_named(old, new, message):
    found = breaks(surface_of(THING), surface_of(THING.replace(old, new)))
    if message:
        assert len(found) == 1 and message in found[0]
    else:
        assert THING.replace(old, new) != THING and not found
