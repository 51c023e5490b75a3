"""What every engine must do. The jobs are nested functions, so that they travel whole."""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import psutil
import pytest

import psclient
from psclient import TaskSpec
from psclient.cluster.gate import tokens
from psclient.cluster.spec import Task
from psclient.launch.engine import ClusterSetup, Engine, engine_maker
from psclient.launch.process.messages import EntryPoint
from psclient.launch.shipped_files import ShippedFiles
from psclient.launch.supervisor import TaskSupervisor
from psclient.tests.ports import listening, open_ports
from psclient.tests.support import (
    LIMIT,
    in_background,
    python,
    run_python,
    states,
    until,
    until_live,
    worker_index,
)

pytestmark = pytest.mark.timeout(300)
EXAMPLES = Path(psclient.__file__).parents[1] / "examples"
SMALL = {"worker": 1, "ps": 1}


def only_on(*names):
    engine = os.environ.get("PSCLIENT_TEST_ENGINE", "local")
    return pytest.mark.skipif(engine not in names, reason=f"for {' and '.join(names)}")


def example(name, *args):
    command = [sys.executable, EXAMPLES / name, *args]
    run = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.slow
def test_movielens(engine):
    out = example("movielens.py", "--on", engine.name)
    assert float(re.search(r"Held-out RMSE: ([\d.]+)", out)[1]) <= 0.90
    assert re.search(r"(?s)\[chief:0] One bad step: .*is not in.*Training carries on.*Epoch 3", out)


@only_on("ray", "yarn")
@pytest.mark.slow
def test_the_examples_of_the_engines_page(engine):
    page = (EXAMPLES.parent / f"docs/{engine.name}.md").read_text()
    program = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page))
    docstring = getattr(psclient, f"{engine.name.title()}Cluster").__doc__
    assert textwrap.dedent(docstring.split("```")[1].removeprefix("python")) in program
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=280)
    assert run.returncode == 0 and b"[chief:0]" in run.stdout, run.stderr.decode()


def test_a_job_gets_its_files_survives_a_kill_and_is_evaluated(
    engine, tmp_path, monkeypatch, capsys
):
    (tmp_path / "my data.txt").write_text("shipped")
    (tmp_path / "travels.py").write_text("def count(stop): yield from range(stop)\nANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    awkward, events, victim = json.dumps({"a": {"b": "$HOME `x` \\ é"}}), [], tmp_path / "victim"
    ballast, secrets = os.urandom(5 << 20), []

    def train(client):
        import tensorflow as tf
        import travels

        with client.strategy.scope():
            steps = tf.Variable(0)
        step = tf.function(lambda: steps.assign_add(1))
        saver = client.checkpoint(tmp_path / "saved", steps=steps)
        try:
            client.checkpoint("relative", steps=steps).close()
        except ValueError as error:
            print("refused:", "lasts only as long as this attempt" in str(error))
        first = client.status().workers[1]
        values = [client.schedule(step, worker=1) for _ in range(2000)]
        values[0].fetch()
        victim.write_text(first.address)
        print("killing", first.resources["memory"] >> 20, first.resources["ssd"])
        client.join()
        saver.save()
        while not (tmp_path / "replaced").exists():
            client.schedule(step).fetch()
        client.schedule(step, worker=1).fetch()
        saver.save()
        # A shipped module's generator runs on the workers, one of which is a replacement.
        number = tf.TensorSpec([], tf.int64)
        numbers = psclient.ShardedDataset.from_generator([10] * 4, travels.count, number)
        assert client.run_epoch(lambda batch: batch, numbers).total == 180
        given = Path("my data.txt").read_text(), travels.ANSWER, os.environ["AWKWARD"], ballast
        return given, steps.numpy()

    def evaluate(path):
        import tensorflow as tf

        return tf.train.load_variable(path, "steps/.ATTRIBUTES/VARIABLE_VALUE")

    def monitor(event):
        events.append(event)
        if event.kind == "ready":
            address = until(lambda: victim.exists() and victim.read_text())
            until(lambda: len(listening(engine.processes())) == 5)  # TensorBoard may be late
            assert not open_ports(engine.processes(), at_least=5)
            (token,) = {psutil.Process(p).environ()["PSCLIENT_TOKEN"] for p in engine.processes()}
            assert not engine.shows(token) and token not in tokens.held()
            secrets.append(token)
            kill_server_at(address, engine)
        if event.kind == "started" and any(earlier.kind == "lost" for earlier in events):
            (tmp_path / "replaced").touch()

    given, steps = psclient.run(
        train,
        {"worker": TaskSpec(2, "1.5 GiB", resources={"ssd": 1}), "ps": 1, "tensorboard": 1},
        **{**engine.options, "env": {**engine.options["env"], "AWKWARD": awkward}},
        files=[tmp_path / "my data.txt"],
        modules=["travels"],
        evaluate_fn=evaluate,
        checkpoint_dir=tmp_path / "saved",
        monitor=monitor,
    )
    assert given == ("shipped", 42, awkward, ballast) and steps > 2000
    assert "[chief:0] killing 1536 1\n" in (printed := capsys.readouterr()).out
    assert "[chief:0] refused: True" in printed.out or (tmp_path / "relative").is_dir()
    assert re.search(r"\[tensorboard:0] TensorBoard is at http://\S+/[\w-]{22}/\n", printed.err)
    assert secrets[0] not in f"{printed} {events}"
    assert [event.task for event in events if event.kind == "lost"] == ["worker:1"]
    scores = [event.detail[1] for event in events if event.kind == "evaluated"]
    assert len(scores) == 2 and scores[-1] == steps
    timed = {event.kind for event in events if event.seconds}
    assert timed == {"ready", "trained", "evaluated"} and engine.ending() in (None, "SUCCEEDED")


def kill_server_at(address, engine):
    port = int(address.rpartition(":")[2])
    for pid in engine.processes():
        sockets = psutil.Process(pid).net_connections("tcp")
        if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets):
            return os.kill(pid, signal.SIGKILL)
    raise AssertionError(f"None of this job's processes listens at {address}.")


@pytest.mark.slow
@only_on("local")  # `test_modules_learn_their_ranks...` has a second attempt on each engine
@pytest.mark.parametrize(("failures", "retries"), [(1, 2), (2, 1)])
def test_retries_resume_from_the_checkpoint(engine, tmp_path, failures, retries):
    events = []

    def train(client):
        import tensorflow as tf

        with client.strategy.scope():
            seen = tf.Variable(0)
        saver = client.checkpoint(tmp_path, seen=seen)
        saver.restore()
        client.schedule(tf.function(lambda: seen.assign_add(1))).fetch()
        saver.save()
        if psclient.current_task().attempt < failures:
            raise KeyError(f"after {seen.numpy()} attempts")
        return seen.numpy()

    options = {"retries": retries, "monitor": events.append, **engine.options}
    if failures <= retries:
        assert psclient.run(train, SMALL, **options) == failures + 1
    else:
        with pytest.raises(KeyError, match=f"after {retries + 1} attempts") as caught:
            psclient.run(train, SMALL, **options)
        assert re.search(r"(?s)/job:chief.*in train\n.*KeyError", str(caught.value.__cause__))
    assert sum(event.kind == "ready" for event in events) == min(failures, retries) + 1


@pytest.mark.slow
def test_a_start_that_waits_says_why_and_times_out_with_the_log(
    engine, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(Engine, "reminder_seconds", 0.2)
    (tmp_path / "tensorflow.py").write_text("import time\nprint('so slow')\ntime.sleep(600)")
    why = "Its container is RUNNING" if engine.name == "yarn" else "process is still starting up"
    reminder = r"(?s)Still waiting for .*/job:ps/task:0 after \d+ s"
    reminder += rf".*/job:chief/task:0: .*{why}.*so slow.*/job:ps.*{why}.*so slow"
    supervisors, open_engine = [], TaskSupervisor.open
    monkeypatch.setattr(TaskSupervisor, "open", lambda s: (supervisors.append(s), open_engine(s)))
    job = in_background(
        lambda: psclient.run(print, SMALL, files=[tmp_path / "tensorflow.py"], **engine.options)
    )
    try:
        until(lambda: sum(bool(re.match(reminder, text)) for text in caplog.messages) >= 2, 200)
    finally:
        supervisors[0].start_timeout = 1  # a short one from the start would race with the engine
        error = job.exception(LIMIT)
    assert isinstance(error, TimeoutError) and engine.ending() in (None, "FAILED")
    assert re.search(r"(?s)/job:chief/task:0 did not.*/job:ps.*so slow", str(error))
    if engine.name == "yarn":
        assert re.search(r"waiting for the YARN application \S+ after .* ACCEPTED", caplog.text)


@pytest.mark.slow
def test_a_task_that_dies_at_its_start_fails_the_job_at_once(engine, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('a broken installation')")
    with pytest.raises(RuntimeError, match=r"(?s)/job:.*a broken installation"):
        psclient.run(print, SMALL, files=[tmp_path / "tensorflow.py"], **engine.options)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
@pytest.mark.slow
def test_nothing_outlives_the_caller(engine, tmp_path, how):
    module = tmp_path / "lingers.py"
    module.write_text("import subprocess\nprint('up')\nsubprocess.run(['sleep', '600'])")
    script = f"""if True:
        import psclient
        psclient.run(tasks={{"worker": 1}}, task_module={str(module)!r}, **{engine.options!r})
    """
    with python(script, start_new_session=True) as caller:
        try:
            assert "[worker:0] up\n" in caller.stdout and engine.processes()
            assert engine.name != "ray" or engine.requested()
            os.killpg(caller.pid, how)
            assert caller.wait(LIMIT)
        finally:
            caller.kill()
    until(lambda: not engine.leftovers(), 40)
    assert engine.ending() in (None, "KILLED" if how == signal.SIGINT else "FAILED")


@pytest.mark.slow
def test_modules_learn_their_ranks_and_one_failure_ends_all(engine, tmp_path, capsys):
    (tmp_path / "ranks.py").write_text(
        "import os, time, psclient\n"
        "task = psclient.current_task()\n"
        "print(task.rank, os.environ['WORLD_SIZE'], list(task.spec['worker']))\n"
        "time.sleep(600) if task.job == 'ps' or task.attempt < task.rank else 1 / task.attempt\n"
    )
    tasks = {"worker": 2, "ps": 1}
    psclient.run(tasks=tasks, task_module=tmp_path / "ranks.py", retries=1, **engine.options)
    assert {"[worker:0] 0 3 [0, 1]", "[worker:1] 1 3 [0, 1]"} <= {
        *capsys.readouterr().out.splitlines()
    }


@only_on("ray", "yarn")
@pytest.mark.slow
def test_a_cluster_for_a_client_replaces_workers_and_scales(engine):
    import tensorflow as tf

    where = tf.function(worker_index)
    with engine.cluster(workers=1) as cluster, psclient.Client(cluster) as client:
        cluster.scale(2)
        assert states(client) == {0: "live", 1: "live"}
        assert not open_ports(engine.processes(), at_least=3)
        kill_server_at(cluster.spec["worker"][1], engine)
        assert client.schedule(where, worker=1).fetch(2 * LIMIT) == 1
        cluster.scale(1)
        until_live(client, 0)
        assert engine.name != "ray" or len(engine.requested()) == 2


@only_on("ray")
def test_ray_places_by_label_and_shows_a_task_only_its_own_gpus(engine, tmp_path, capsys):
    (tmp_path / "gpus.py").write_text(
        "import os\nprint(os.environ['CUDA_VISIBLE_DEVICES'], os.environ['FROM_RAY'])"
    )
    options = {"task_module": tmp_path / "gpus.py", **engine.options}
    tasks, requests = {"chief": 1, "worker": TaskSpec(gpus=1, label="rack=b")}, []

    def monitor(event):
        if event.kind == "requested":  # no task can end before this has returned
            requests.append(engine.requested())

    environment = {"env_vars": {"FROM_RAY": "yes"}}
    psclient.run(tasks=tasks, environment=environment, monitor=monitor, **options)
    assert {"[chief:0] -1 yes", "[worker:0] 0 yes"} <= {*capsys.readouterr().out.splitlines()}
    assert sorted(requests[0], key=len) == [{}, {"rack": ["b"]}]
    with pytest.raises(TimeoutError, match=r"asks Ray for .*'GPU': 1.* label rack=c"):
        psclient.run(tasks={"worker": TaskSpec(gpus=1, label="rack=c")}, start_timeout=1, **options)


@only_on("ray")
@pytest.mark.slow
def test_ray_gives_a_task_its_working_dir_beside_the_shipped_files(engine, tmp_path):
    (project := tmp_path / "project").joinpath("data").mkdir(parents=True)
    for name in ("top", "data/own", "data/both"):
        (project / name).write_text("uploaded")
    (project / "reads.py").write_text(
        "print(*(open(name).read() for name in ('top', 'data/own', 'data/both')))"
    )
    (tmp_path / "both").write_text("shipped")
    options = {
        "tasks": {"worker": 1},
        "task_module": "reads",
        "files": {"data/both": str(tmp_path / "both")},
        "environment": {"working_dir": str(project)},
        **engine.options,
    }
    out = run_python(f"import psclient; psclient.run(**{options!r})")
    assert "[worker:0] uploaded uploaded shipped\n" in out
    with pytest.raises(ValueError, match=r"Move .*working_dir.* to ray\.init"):
        psclient.run(**options)  # this process has called ray.init


@only_on("yarn")
@pytest.mark.slow
def test_yarn_lets_default_tasks_use_their_memory_on_a_machine_with_many_cores(engine, tmp_path):
    library, source = tmp_path / "many_cores.so", Path(__file__).with_name("many_cores.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    events = []

    def train(client):
        import keras
        import numpy as np
        import psutil
        import pyarrow.parquet

        rows = pyarrow.table({"id": np.arange(640), "click": np.ones(640, "float32")})
        pyarrow.parquet.write_table(rows, tmp_path / "rows.parquet")
        data = psclient.ShardedDataset.from_parquet(tmp_path / "rows.parquet", 64, label="click")
        with client.strategy.scope():
            table = keras.layers.Embedding(1 << 20, 32)  # 128 MiB, and as much for its slot
            model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
            model.compile("adagrad", "mse")
        psclient.keras.Trainer(model, client).fit(data.map(lambda x, y: (x["id"], y)), verbose=0)
        client.checkpoint(tmp_path / "saved", model=model).save()
        unused = {}
        for process in psutil.process_iter(["environ", "memory_info"]):
            if container := (process.info["environ"] or {}).get("SKEIN_CONTAINER_ID"):
                memory = process.info["memory_info"]
                unused[container] = unused.get(container, 0) + (memory.vms - memory.rss >> 20)
        return len(os.sched_getaffinity(0)), unused

    cores, unused = psclient.run(
        train,
        SMALL,
        prologue=f"export LD_PRELOAD={library}",
        monitor=events.append,
        **engine.options,
    )
    assert cores == 128 and not [event for event in events if event.kind == "lost"]
    # So each task can use 1,740 of its 2,048 MiB before it maps 2.1 times 2,048.
    assert len(unused) == 3 and max(unused.values()) < 2560, unused


@only_on("yarn")
def test_yarn_kills_a_task_that_maps_too_much_and_the_error_says_what_to_do(engine, tmp_path):
    (tmp_path / "maps.py").write_text(
        "import mmap, time\nunused = mmap.mmap(-1, 4400 << 20)\ntime.sleep(600)"
    )
    with pytest.raises(RuntimeError, match="killed by YARN .* 4.2 GB virtual .* their 2048 MiB"):
        psclient.run(tasks={"worker": 1}, task_module=tmp_path / "maps.py", **engine.options)


@only_on("yarn")
@pytest.mark.slow
def test_yarn_unpacks_an_environment_and_says_why_it_refuses(engine, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "environment.zip", "w") as packed:
        entry = zipfile.ZipInfo("bin/python")
        entry.external_attr = 0o100755 << 16
        packed.writestr(entry, f'#!/bin/sh\nPACKED=yes exec {sys.executable} "$@"\n')
    (tmp_path / "empty.py").write_text("import os\nassert os.environ['PACKED'] == 'yes'")
    options = {"task_module": tmp_path / "empty.py", **engine.options}
    psclient.run(tasks={"worker": 1}, environment=archive, **options)
    with pytest.raises(RuntimeError, match="Invalid resource request"):
        psclient.run(tasks={"worker": TaskSpec(memory="1 TiB")}, **options)
    assert engine.ending() == "FAILED"
    with pytest.raises(Exception, match="unknown queue: nowhere"):
        psclient.run(tasks={"worker": 1}, **{**options, "queue": "nowhere"})


@only_on("yarn")
@pytest.mark.slow
def test_yarn_grants_a_small_container_right_after_a_large_one(engine):
    """Tasks 0 are in the application's spec. Tasks 1 are asked for later, as replacements are."""
    tasks, events = {"ps": TaskSpec(memory=2048), "worker": TaskSpec(memory=1024)}, queue.Queue()
    setup = ClusterSetup(tasks, ShippedFiles(), engine.options["env"], preload=())
    yarn, main = (
        engine_maker("yarn", {})(setup, events.put),
        "psclient.launch.process.messages:TaskPipe.announce_started",
    )
    try:
        yarn.open()
        for index, (large, small) in enumerate([(0, 1), (2, 3)]):
            yarn.launch(large, EntryPoint(Task("ps", index), main))
            until(lambda: not yarn._app.get_containers(states=["REQUESTED"]))
            yarn.launch(small, EntryPoint(Task("worker", index), main))
            missing = {large, small}
            while missing:
                if (event := events.get(timeout=LIMIT)).kind == "started":
                    missing.remove(event.launch_id)
        assert yarn._containers.container_of(1) == "worker_0"  # it needed no second request
    finally:
        yarn.close(None)


@only_on("local")
@pytest.mark.skipif("PSCLIENT_TEST_TORCH" not in os.environ, reason="see make test-engines")
def test_the_pytorch_example():
    out = example("all_reduce.py", "--python", os.environ["PSCLIENT_TEST_TORCH"])
    assert sorted(out.splitlines()) == [
        f"[worker:{n}] Rank {n} of 2 has the sum 11." for n in (0, 1)
    ]
