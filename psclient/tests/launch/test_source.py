"""The source of a job's functions goes with them, for AutoGraph and for tracebacks."""

import importlib.util
import inspect
import pickle
import re
import sys

import pytest

from psclient.pickling import pickler
from psclient.tests.support import run_python

# Each form has an `if` on a tensor, which only AutoGraph can turn into a graph.
FORMS = """
import functools, typing
import keras, tensorflow as tf

@tf.function
def at_top_level(x: tf.Tensor) -> typing.Any:  # only the annotations use these modules
    if x > 0:
        x *= 2
    return x

@tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
def traced(x):
    return 2 * x if x > 0 else x

traced(1)

def negated(function):
    @functools.wraps(function)
    def wrapper(x):
        return -function(x) if x > 0 else x
    return wrapper

@negated
def decorated(x):
    return -2 * x if x > 0 else x

class Doubler(keras.layers.Layer):
    def call(self, x):
        return 2 * x if x > 0 else x

    @tf.function
    def method(self, x):
        return 2 * x if x > 0 else x

anonymous = lambda x: 2 * x if x > 0 else x

def forms():
    def nested(x):
        return 2 * x if x > 0 else x

    inner = lambda x: 2 * x if x > 0 else x
    layer = Doubler()
    plain = decorated, layer.call, anonymous, nested, inner
    return [at_top_level, traced, layer.method, *map(tf.function, plain)]
"""
JOB = """
def numbers(stop):
    yield 1 // stop

def train(client):
    print([int(client.schedule(form, (tf.constant(3),)).fetch()) for form in forms()])
    data = psclient.ShardedDataset.from_generator([0], numbers, tf.TensorSpec([], tf.int64))
    try:
        client.run_epoch(lambda batch: batch, data)
    except tf.errors.OpError as error:
        print(error.message)
    client.checkpoint(directory, v=tf.Variable(0)).save()

def evaluate(path):
    raise KeyError([int(form(tf.constant(4))) for form in forms()])

try:
    psclient.run(train, {"worker": 1, "ps": 1}, evaluate_fn=evaluate, checkpoint_dir=directory)
except KeyError as error:
    print(error.__cause__)
"""
START = "import psclient, sys\ndirectory = sys.argv[1]\n"


def check_output(out, file_pattern):
    assert f"[chief:0] {[6] * 8}" in out and f"KeyError: {[8] * 8}" in out, out
    assert re.search(rf'File "{file_pattern}", line \d+, in evaluate\n +raise KeyError\(', out)
    assert re.search(rf'File "{file_pattern}", line \d+, in numbers\n.* yield 1 // stop', out)


@pytest.mark.slow
def test_a_script_that_is_edited_while_it_runs(tmp_path):
    edit = "text = open(__file__).read()\nopen(__file__, 'w').write(text.replace('2', '5'))\n"
    (script := tmp_path / "main.py").write_text(START + edit + FORMS + JOB)
    start = "import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    check_output(run_python(start, script, tmp_path), re.escape(str(script)))
    assert "5 * x" in script.read_text()


@pytest.mark.skipif(not importlib.util.find_spec("IPython"), reason="see make test-engines")
def test_the_cells_of_a_notebook(tmp_path):
    notebook = f"""if True:
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        future = "from __future__ import annotations"
        later = "def later(x: Undefined): return x if x > 0 else -x"
        use = "_forms = forms\\ndef forms(): return [*_forms()[:-1], twice]"
        twice = "twice = tf.function(lambda x: 2 * later(x))"
        for cell in {[START, FORMS]!r} + [future, later, twice, use, {JOB!r}]:
            shell.run_cell(cell, store_history=True).raise_error()
    """
    out = run_python(notebook, tmp_path, env={"IPYTHONDIR": str(tmp_path)})
    check_output(out, r"<ipython-input-7-\w+>")


def test_a_class_from_a_cell_keeps_its_source_after_a_job_has_returned_one():
    """Unpickling the result gives the caller's own class the methods that came back."""
    task = """if True:
        import inspect, pickle, sys
        from psclient.pickling import pickler

        model = pickle.loads(sys.stdin.buffer.read())
        sys.stdout.buffer.write(pickler.dumps((model, inspect.getsource(model.step))))
    """
    caller = f"""if True:
        import linecache, pickle, subprocess, sys
        from psclient.pickling import pickler

        cell = "class Model:\\n    def step(self): return 1\\n"
        linecache.cache["<cell-1>"] = len(cell), None, cell.splitlines(True), "<cell-1>"
        exec(compile(cell, "<cell-1>", "exec"))
        for _ in range(2):
            command, pickled = [sys.executable, "-c", {task!r}], pickler.dumps(Model())
            model, source = pickle.loads(subprocess.check_output(command, input=pickled))
            print(type(model) is Model, source.strip())
    """
    assert run_python(caller) == "True def step(self): return 1\n" * 2


@pytest.fixture
def module(tmp_path, monkeypatch):
    """A module whose functions are pickled by value, because they are nested."""
    (tmp_path / "makers.py").write_text(
        "def double(x):\n    return 2 * x if x > 0 else x\n"
        "def make():\n    return lambda y: (lambda x: 3 * x if x > 0 else x)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("makers")
    del sys.modules["makers"]


def test_another_version_of_a_module_keeps_its_own_source(module, tmp_path):
    path, pickled = tmp_path / "makers.py", pickler.dumps(module.make())
    path.write_text(path.read_text().replace("2", "20").replace("3", "30"))
    script = f"""if True:
        import pickle, tensorflow as tf

        triple = tf.function(pickle.loads({pickled!r})(0))
        print(int(triple(tf.constant(1))))
        import makers
        triple = tf.function(pickle.loads({pickled!r})(0))
        print(int(tf.function(makers.double)(tf.constant(1))), int(triple(tf.constant(1))))
    """
    assert run_python(script).split() == ["3", "20", "3"]


def test_source_that_has_been_lost_is_not_replaced_by_the_new_text(module, tmp_path):
    path = tmp_path / "makers.py"
    path.write_text(path.read_text().replace("3 *", "4 *"))
    with pytest.warns(UserWarning, match="makers.py has been changed or removed since <lambda>"):
        pickled = pickler.dumps(module.make())
    script = f"""if True:
        import linecache, pickle

        triple = pickle.loads({pickled!r})(0)
        print(triple(1), linecache.getlines(triple.__code__.co_filename))
    """
    assert run_python(script) == "3 []\n"


def test_unpickling_in_the_same_process_does_not_hide_later_edits(module, tmp_path):
    pickle.loads(pickler.dumps(module.make()))
    (tmp_path / "makers.py").write_text("def double(x): return x + x\n")
    assert "x + x" in inspect.getsource(importlib.reload(module).double)
