"""Every example in a docstring of the public API runs, each one alone."""

import contextlib
import inspect
import os
import re
import runpy
import textwrap
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import portpicker
import pytest
import tensorflow as tf

import psclient
from psclient.cluster.gate import tokens
from psclient.membership.connection import identify
from psclient.process_state import PROCESS
from psclient.tests.support import LIMIT, python

API_PAGE = runpy.run_path(str(Path(__file__).parents[2] / "tools/api_page.py"))
MAKES_ITS_OWN_CLIENT = re.compile(r"\bpsclient\.(\w*Client|\w+Cluster|run)\(")


def documented():
    """Returns each public class, function, method and property. One that is inherited is once."""
    names = {}
    for name, thing in API_PAGE["public_things"]().items():
        names[thing] = name
        for key, member in API_PAGE["members"](thing).items() if inspect.isclass(thing) else ():
            names.setdefault(member, f"{name}.{key}")
    return {name: thing for thing, name in names.items()}


DOCUMENTED = documented()
EXAMPLES = [
    pytest.param(example, id=name)
    for name, thing in DOCUMENTED.items()
    for example in API_PAGE["examples"](thing)
]


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_the_example_runs(example, cluster, connect, tmp_path, monkeypatch):
    script = tmp_path / "example.py"  # a file, because AutoGraph reads the source
    script.write_text(example.code)
    compile(example.code, script, "exec")
    if example.needs_engine:  # the next test and those of the engines run these
        return
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    given = {"psclient": psclient, "tf": tf, "np": np, "keras": keras}
    with mock.patch.dict(os.environ), contextlib.ExitStack() as stack:
        if not MAKES_ITS_OWN_CLIENT.search(example.code):
            given["client"] = stack.enter_context(connect(cluster))  # its exit joins
        runpy.run_path(str(script), given, run_name="__main__")
    assert PROCESS.client is None, "The example left its client open."


def test_the_example_of_serve_answers():
    ((code, _),) = API_PAGE["examples"](psclient.serve)
    port = portpicker.pick_unused_port()
    with python("import psclient\n" + code.replace("2222", str(port)), warm=True) as server:
        try:
            assert identify(f"localhost:{port}", LIMIT, tokens.shared()) == ("ps", 0)
        finally:
            server.kill()


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, thing in DOCUMENTED.items()
        if name.partition(".")[0] in ("Client", "RemoteValue", "wait", "as_completed")
        and not isinstance(thing, property)
    ],
)
def test_an_entry_point_of_the_client_has_an_example_and_describes_its_arguments(name):
    thing = DOCUMENTED[name]
    assert API_PAGE["examples"](thing)
    function = psclient.Client.__init__ if thing is psclient.Client else thing
    if inspect.isfunction(function):
        described = re.findall(r"(?m)^ {4}\**(\w+): ", inspect.getdoc(thing))
        assert inspect.signature(function).parameters.keys() - {"self", *described} == set()


def test_an_example_is_rendered_whole_and_a_malformed_one_is_refused():
    code = "def f():\n    return 1\n\nf()\n"
    block = f"```python\n{code}```"

    def thing():
        pass

    thing.__doc__ = f"Does.\n\nArgs:\n    x: One.\n\nExample:\n{textwrap.indent(block, '    ')}"
    assert API_PAGE["examples"](thing) == [(code, False)]
    assert API_PAGE["prose"](thing) == f"Does.\n\nArgs:\n\n- `x`: One.\n\nExample:\n\n{block}"
    thing.__doc__ = "Does.\n\nExample:\n    f()"
    with pytest.raises(AssertionError, match="A bad example"):
        API_PAGE["examples"](thing)
