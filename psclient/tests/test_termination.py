"""`SigtermHandler`, in processes that have no TensorFlow."""

import contextlib
import signal
import time

import pytest

import psclient
from psclient import termination
from psclient.tests.support import LIMIT, python, run_python, until

HEADER = """
import hashlib, os, signal, sys, threading
from psclient.termination import SigtermHandler, await_writes, has_come, unbroken_write

def say(word):
    print(word, flush=True)

def stuck():
    say("preparing")
    threading.Event().wait()
"""


@contextlib.contextmanager
def terminated(script, seconds=3600):
    """Runs `script`, and sends it SIGTERM when it has printed a line."""
    with python(HEADER + script, env={"PSCLIENT_SIGTERM_SECONDS": str(seconds)}) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.terminate()
            yield process
        finally:
            process.kill()


def ending(process):
    return process.wait(LIMIT), process.stdout.read().split()


@pytest.mark.parametrize("prepare", ["print('prepared')", "(print('prepared'), 1 / 0)"])
def test_it_prepares_and_exits_while_the_main_thread_is_outside_python(prepare):
    script = f"""
SigtermHandler(lambda: {prepare})
threading.Timer(0.05, say, ["ready"]).start()
hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""
    with terminated(script) as process:
        assert ending(process) == (143, ["prepared"])


def test_the_time_limit_ends_it_and_close_waits_for_that():
    script = "with SigtermHandler(stuck):\n say('ready'); input()\nsay('went on')"
    with terminated(script, seconds=1) as process:
        assert process.stdout.readline() == "preparing\n"
        print(file=process.stdin, flush=True)
        assert ending(process) == (143, [])


def test_a_second_signal_ends_it_but_an_echo_of_the_first_does_not():
    began = time.monotonic()
    with terminated("SigtermHandler(stuck); say('ready'); input()") as process:
        until(lambda: process.terminate() or process.poll())
        assert ending(process) == (143, ["preparing"]) and time.monotonic() > began + 1


@pytest.mark.parametrize(
    ("linger", "action", "seconds", "expected"),
    [
        (False, "None", 3600, (143, ["prepared", "own"])),
        (False, "sys.exit(7)", 3600, (7, ["prepared", "own"])),
        (True, "os.write(writer, b'x')", 3600, (0, ["prepared", "own", "finished"])),
        (True, "None", 2, (143, ["prepared", "own"])),
    ],
)
def test_the_programs_own_handler_is_called_afterwards(linger, action, seconds, expected):
    script = f"""
reader, writer = os.pipe()
signal.signal(signal.SIGTERM, lambda *_: (say("own"), {action}))
with SigtermHandler(lambda: say("prepared"), linger={linger}):
    say("ready")
    os.read(reader, 1)
say("finished")
"""
    with terminated(script, seconds) as process:
        assert ending(process) == expected


@pytest.mark.parametrize(
    ("own_handler", "expected"),
    [
        ("signal.SIG_DFL", (143, ["first", "prepared"])),
        ("lambda *_: None", (0, ["first", "prepared", "second"])),
    ],
)
def test_a_write_is_finished_and_the_next_begins_only_if_the_program_goes_on(own_handler, expected):
    script = f"""
signal.signal(signal.SIGTERM, {own_handler})
SigtermHandler(lambda: (await_writes(), say("prepared")), linger=True)
with unbroken_write():
    say("ready")
    while not has_come():
        pass
    with unbroken_write():
        say("first")
with unbroken_write():
    say("second")
"""
    with terminated(script) as process:
        assert ending(process) == expected


def test_it_leaves_alone_forks_later_handlers_and_an_ignored_signal():
    script = """
import multiprocessing
with SigtermHandler(stuck) as handler:
    child = multiprocessing.get_context("fork").Process(target=signal.pause)
    child.start(); child.terminate(); child.join()
    assert child.exitcode == -signal.SIGTERM
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and signal.set_wakeup_fd(-1) == -1
with SigtermHandler(stuck):
    signal.signal(signal.SIGTERM, later := lambda *_: say("later"))
    signal.raise_signal(signal.SIGTERM)
assert signal.getsignal(signal.SIGTERM) is later

closer = threading.Thread(target=SigtermHandler(stuck).close)
closer.start(); closer.join()
signal.raise_signal(signal.SIGTERM)

signal.signal(signal.SIGTERM, signal.SIG_IGN)
with SigtermHandler(stuck):
    signal.raise_signal(signal.SIGTERM)
"""
    assert run_python(HEADER + script).split() == ["later", "later"]


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_time_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv("PSCLIENT_SIGTERM_SECONDS", text)
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(ValueError, match="PSCLIENT_SIGTERM_SECONDS must be a number"):
        termination.SigtermHandler(print)
    assert signal.getsignal(signal.SIGTERM) == before


MODULE = """
import os, pathlib, signal, sys, time

signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path(os.environ["NOTE"]).touch()))
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(60)
"""


def test_a_task_passes_it_on_to_its_module(tmp_path):
    (module := tmp_path / "stopping.py").write_text(MODULE)
    env = {"NOTE": str(tmp_path / "note")}
    with pytest.raises(RuntimeError, match="exited with status 143"):
        psclient.run(tasks={"worker": 1}, task_module=module, env=env)
    assert (tmp_path / "note").exists()
