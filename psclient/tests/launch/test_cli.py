"""The `psclient` command, and `serve`."""

import contextlib
import json
import signal
import subprocess

import pytest

import psclient
from psclient import cli
from psclient.cli import flags
from psclient.launch.task_spec import memory_limit
from psclient.tests.servers import free_address
from psclient.tests.support import LIMIT, python, run_python

JOB = """
import os
import tensorflow as tf

def train(client, times=6):
    with client.strategy.scope():
        table = tf.Variable(tf.zeros([1 << 19]))
    assert len(getattr(table, "variables", [table])) == int(os.environ.get("PARTS", 1))
    return client.schedule(tf.function(lambda: tf.constant(times) * int(os.environ["N"]))).fetch()
"""


def command(*args, **popen):
    return python("import runpy; runpy.run_module('psclient', run_name='__main__')", *args, **popen)


@pytest.fixture
def job(tmp_path):
    (tmp_path / "my_job.py").write_text(JOB)
    return f"{tmp_path / 'my_job.py'}:train"


@pytest.mark.parametrize(("chosen", "used"), [("", "system"), ("mimalloc", "mimalloc")])
def test_the_command_chooses_pyarrows_allocator_unless_the_user_has(chosen, used):
    script = """if True:
        import psclient.cli.serve
        def report(options):
            import pyarrow
            print(pyarrow.default_memory_pool().backend_name)
        psclient.cli.serve._serve = report
        psclient.cli.main(["serve"])
    """
    setting = [f"ARROW_DEFAULT_MEMORY_POOL={chosen}"] if chosen else []
    prefix = ["env", "-u", "ARROW_DEFAULT_MEMORY_POOL", *setting]
    assert run_python(script, prefix=prefix).strip() == used


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["--version"], 0, f"psclient {psclient.__version__}"),
        ([], 2, "required: {serve,run"),
        (["serve"], 2, "needs the cluster's spec"),
        (["serve", "--cluster", '{"ps": ["a:1"]}', "--job", "ps", "--index", "3"], 2, "has no"),
        (["run", "train.py"], 2, "as file.py:name"),
        (["run", "absent.py:train"], 2, "no file absent.py"),
        (["run", "absent.jobs:train"], 2, "no module 'absent.jobs'"),
        (["run", "json.absent:train"], 2, "no module 'json.absent'"),
        (["run", "v1.2.py:train"], 2, "its name has a second dot"),
        (["run", "json:loads", "--on", "ray", "--environment", "a.json"], 2, "runtime_env in JSON"),
        (["run", "json:train"], 2, "json has no function 'train'"),
        (["run", "json:loads", "--memory", "much"], 2, "memory must be"),
        (["run", "json:loads", "--variable-partitioner", "even"], 2, "invalid choice"),
        (["run", "json:loads", "--ps-memory", "0"], 2, "--ps-memory must be above 0"),
        (["run", "json:loads", "--worker-vcores", "0"], 2, "--worker-vcores must be"),
        (["run", "json:loads", "--arg", "epochs"], 2, "--arg takes NAME=VALUE"),
        (["run", "json:loads", "--arg", "a-b=1"], 2, "name of a Python argument, not 'a-b'"),
        (["run", "json:loads", "--arg", "a=1", "--arg", "a=2"], 2, "gives a twice"),
        (["run", "shutil:copy", "--arg", "dts=x"], 2, "unexpected keyword argument 'dts'"),
        (["run", "shutil:copy"], 2, "missing a required argument: 'dst'"),
    ],
)
def test_messages(capsys, args, status, message):
    with pytest.raises(SystemExit) as caught:
        cli.main(args)
    assert caught.value.code == status and message in "".join(capsys.readouterr())


def test_an_error_in_the_users_package_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/__init__.py").write_text("int('a')")
    with pytest.raises(ImportError) as caught:
        cli.main(["run", "broken.jobs:train"])
    assert "invalid literal" in str(caught.value.__cause__)


def parse(*args):
    return cli._parser().parse_args(["run", "train.py:train", *args])


def test_a_size_for_one_job_replaces_that_for_all():
    sizes = "--memory 512 --ps-memory 8GiB --vcores 2 --worker-vcores 4 --gpus 1 --worker 3"
    assert flags.task_specs(parse(*sizes.split())) == {
        "chief": psclient.TaskSpec(1, 512, 2),
        "worker": psclient.TaskSpec(3, 512, 4, gpus=1),
        "ps": psclient.TaskSpec(1, 8192, 2),
    }
    assert memory_limit(flags.task_specs(parse("--chief-memory", "1"))["ps"], "local") is None


def test_an_argument_is_json_or_else_text():
    values = {"3": 3, "1e-3": 0.001, "true": True, '[1, "a"]': [1, "a"], '"3"': "3"}
    values.update({"False": False, "None": None, '"None"': "None"})
    texts = "", "007", "NaN", "56e7719", "a=b", "/data/*.csv", "{a}"
    values.update({text: text for text in texts})
    for text, value in values.items():
        assert flags.function_arguments(parse("--arg", f"x={text}")) == {"x": value}


@pytest.mark.slow
def test_run_starts_a_job(job):
    split = "--ps", 2, "--variable-partitioner", "auto", "--env", "PARTS=2", "--arg", "times=5"
    with command("run", job, "--workers", 1, "--env", "N=7", *split) as process:
        assert process.communicate(timeout=LIMIT)[0] == "35\n" and process.returncode == 0


@pytest.mark.slow
def test_one_command_for_every_task_of_a_tf_config(job):
    cluster = {name: [free_address()] for name in ("chief", "worker", "ps", "evaluator")}
    with contextlib.ExitStack() as stack:
        tasks = {}
        for name in cluster:
            config = json.dumps({"cluster": cluster, "task": {"type": name, "index": 0}})
            args = ("serve",) if name == "ps" else ("run", job)
            env = {"TF_CONFIG": config, "N": "2"}
            tasks[name] = stack.enter_context(command(*args, env=env, stderr=subprocess.DEVNULL))
            stack.callback(tasks[name].kill)
        assert tasks["chief"].communicate(timeout=LIMIT)[0] == "12\n"
        assert [tasks[name].wait(LIMIT) for name in ("chief", "worker", "evaluator")] == [0, 0, 0]
        assert tasks["ps"].poll() is None  # it was not asked to exit when done
        tasks["ps"].send_signal(signal.SIGINT)
        assert tasks["ps"].wait(LIMIT) == 130
