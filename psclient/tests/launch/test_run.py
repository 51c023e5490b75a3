"""Mistakes in a job, and the corners of running one locally."""

import os
import site
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import psclient
from psclient import TaskSpec

LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("memory", "mebibytes"),
    [(512, 512), ("16 GiB", 16384), ("1.5gi", 1536), (" 2 GB ", 1908), ("100M", 96)],
)
def test_memory(memory, mebibytes):
    assert TaskSpec(memory=memory).memory == mebibytes


@pytest.mark.parametrize(
    "options",
    [{"memory": "16"}, {"memory": 0}, {"memory": "a lot"}, {"instances": -1}, {"vcores": 0.5}],
)
def test_a_bad_task_spec(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        TaskSpec(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_fn": lambda client, lock=LOCK: 0}, "train_fn cannot be pickled.*lock"),
        ({"train_fn": None}, "train_fn must be a function"),
        ({"tasks": {"worker": 2}}, 'at least one "ps"'),
        ({"tasks": {"worker": 1, "ps": 1, "chief": 2}}, 'one "chief" task, not 2'),
        ({"tasks": {"workers": 1, "ps": 1}}, "no kind of task called 'workers'"),
        ({"tasks": {"worker": 1, "ps": 1, "evaluator": 1}}, "evaluate_fn need each other"),
        ({"evaluate_fn": print}, "evaluator task needs checkpoint_dir"),
        ({"on": "slurm"}, 'on must be "local", "ray" or "yarn"'),
        ({"retries": -1}, "retries must be"),
        ({"adress": "x"}, "no option 'adress'"),
        ({"files": "absent.csv"}, "Cannot ship .*absent.csv"),
        ({"files": {"../up": __file__}}, "must be a relative path"),
        ({"modules": ["no_such_module"]}, "Cannot ship 'no_such_module'"),
        ({"env": {"A=B": 1}}, "env cannot set"),
        ({"environment": {"pip": []}}, "must be a Python interpreter"),
    ],
)
def test_a_bad_job(options, message):
    events = []
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        psclient.run(**{"train_fn": print, "retries": 2, "monitor": events.append, **options})
    assert not events


def test_an_error_in_the_monitor_is_not_retried(tmp_path):
    (module := tmp_path / "empty.py").touch()
    attempts = set()

    def monitor(event):
        attempts.add(event.attempt)
        if event.kind == "started":
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        psclient.run(task_module=module, retries=3, monitor=monitor)
    assert attempts == {0}


def test_what_a_job_writes_beside_its_files_is_kept(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (module := tmp_path / "writes.py").write_text("open('model.txt', 'w').close()")
    psclient.run(tasks={"worker": 1}, task_module=module, files=[__file__])
    (kept,) = tmp_path.glob("*/model.txt")
    assert f"left files in {kept.parent}" in capsys.readouterr().err


def test_a_task_gives_its_children_the_callers_modules_but_not_its_python(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    seen = tmp_path / "seen"
    text = f"import os, pathlib; pathlib.Path({str(seen)!r}).write_text(os.environ['PYTHONPATH'])"
    (module := tmp_path / "task.py").write_text(text)
    psclient.run(tasks={"worker": 1}, task_module=module)
    entries = seen.read_text().split(os.pathsep)
    assert str(tmp_path) in entries
    assert not {os.path.dirname(os.__file__), *site.getsitepackages()} & {*entries}


def test_a_module_ends_as_a_script_does_and_no_namesake_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/task.py").write_text("log = open('log', 'w'); log.write('new')")
    (tmp_path / "task.py").write_text("raise SystemExit(3)")
    psclient.run(tasks={"worker": 1}, task_module="new/task.py")
    assert (tmp_path / "log").read_text() == "new"
    with pytest.raises(RuntimeError, match="/job:worker/task:0 exited with status 3"):
        psclient.run(tasks={"worker": 1}, task_module="task.py")


def test_an_evaluator_that_keeps_dying_fails_the_job(tmp_path):
    def train(client):
        import tensorflow as tf

        client.checkpoint(tmp_path, v=tf.Variable(0)).save()

    with pytest.raises(RuntimeError, match="evaluator.* lost 3 times .* status 9"):
        psclient.run(train, evaluate_fn=lambda path: os._exit(9), checkpoint_dir=tmp_path)


def test_there_is_no_current_task_outside_a_job():
    with pytest.raises(RuntimeError, match="not a task"):
        psclient.current_task()


def test_a_task_modules_process_needs_only_the_standard_library():
    modules = "psclient.launch.process.fork_server, psclient.roles.entry_points"
    root = Path(psclient.__file__).parents[1]
    subprocess.run([sys.executable, "-S", "-E", "-c", f"import {modules}"], cwd=root, check=True)
