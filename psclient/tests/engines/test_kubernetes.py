"""`psclient manifest` on a real control plane, whose pods run in network namespaces."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from psclient.tests.engines.kubernetes_node import (
    LIMIT,
    PODS,
    ROOT,
    Node,
    api,
    command_and_variables,
    eventually,
    pending_pods,
)
from psclient.tests.ports import open_ports

pytestmark = [
    pytest.mark.timeout(1200),
    pytest.mark.skipif(
        os.environ.get("PSCLIENT_TEST_ENGINE") != "kubernetes", reason="see make test-engines"
    ),
]

PAGE = (ROOT / "docs/kubernetes.md").read_text()
CREATE = "kubectl", "create", "--validate=strict", "--warnings-as-errors"
ODD_TEXT = "$(TF_CONFIG) $$ `id` 'a' \"b\" \\ #c: d\n---\né😀"

JOB = """
import json, os, time
import psclient, tensorflow as tf

def train(client, directory, note):
    with client.strategy.scope():
        steps = tf.Variable(0)
    checkpointer = client.checkpoint(f"{directory}/checkpoints", steps=steps)
    if not checkpointer.restore():
        checkpointer.save()  # any later save is for a SIGTERM

    @tf.function
    def step():
        steps.assign_add(1)
        return tf.distribute.coordinator.experimental_get_current_worker_index()

    first = expected = int(steps.numpy())
    recoveries = 0
    while not os.path.exists(f"{directory}/finish"):
        try:
            values = [client.schedule(step) for _ in range(4)]
            client.join()
            workers = [int(value.fetch()) for value in values]
            expected += 4
            assert steps.numpy() == expected
        except psclient.ParameterServerFailureError:
            client.recover()
            first = expected = int(steps.numpy())
            recoveries += 1
            continue
        print(json.dumps(dict(first=first, steps=expected, workers=workers, recoveries=recoveries)))
        time.sleep(0.1)
    return ascii([note, os.environ["NOTE"]])
"""


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def manifest(*args):
    return output_of(sys.executable, "-m", "psclient", "manifest", "--image", "image:1", *args)


def create(text):
    output_of(*CREATE, "-f", "-", input=text)


def conditions(job):
    status = api(f"apis/batch/v1/namespaces/default/jobs/{job}")["status"]
    return [condition["type"] for condition in status.get("conditions", ())]


def progress(chief, condition=lambda report: True):
    """Waits until the chief's latest report meets the condition, and returns it."""

    def latest():
        assert not chief.has_ended(), chief.log()[-5000:]
        lines = re.findall(r'(?m)^\{"first".*\}$', chief.log())
        return lines and condition(report := json.loads(lines[-1])) and report

    return eventually(latest)


def preempt(pod):
    pod.evict()
    assert pod.exit_status() == 143, pod.log()


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("node")).started() as node:
        yield node


def test_a_job_finishes_although_each_kind_of_pod_is_preempted(node, tmp_path):
    (node.directory / "train.py").write_text(JOB)
    (node.directory / "shared").mkdir()
    flags = ["--workers", "3", "--volume", f"shared:{tmp_path}", "--arg", f"directory={tmp_path}"]
    flags += ["--arg", f"note={ODD_TEXT}", "--env", f"NOTE={ODD_TEXT}"]
    create(manifest("train.py:train", *flags, "--env", "PSCLIENT_SIGTERM_SECONDS=120"))

    hosts = "chief-0", "ps-0", "worker-0", "worker-1"  # worker 2 never finds a node
    chief, ps, first, second = (node.run(f"train-{host}") for host in hosts)
    progress(chief, lambda report: {*report["workers"]} == {0, 1})
    assert not open_ports([pid for pod in (chief, ps, first, second) for pid in pod.pids()], 4)

    preempt(first)
    steps = progress(chief)["steps"]
    before = progress(chief, lambda report: report["steps"] > steps + 4)  # no step ran twice

    preempt(ps)
    first, ps = node.run("train-worker-0"), node.run("train-ps-0")
    after = progress(chief, lambda report: report["recoveries"] and 0 in report["workers"])
    assert after["first"] >= before["steps"]

    preempt(chief)
    chief = node.run("train-chief-0")  # although there are no retries
    assert progress(chief)["first"] >= after["steps"]

    assert list(pending_pods()) == ["train-worker-2"]
    (node.directory / "shared/finish").touch()
    assert chief.exit_status() == 0 and ascii([ODD_TEXT, ODD_TEXT]) in chief.log()
    for role in ("chief", "worker", "ps"):
        eventually(lambda role=role: "Complete" in conditions(f"train-{role}"))
    assert ps.exit_status() == 0 and 0 in (first.exit_status(), second.exit_status())
    assert not pending_pods() and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_chief_fails_for_good_after_its_retries_and_the_manual_removes_its_servers(node):
    create(manifest("absent.py:train", "--name", "clicks", "--retries", "1"))
    (script,) = re.findall(r"(?ms)^```sh\n(until .*?)^```", PAGE)
    with subprocess.Popen(["sh", "-ec", script]) as cleanup:
        try:
            for _ in range(2):
                chief = node.run("clicks-chief-0")
                assert cleanup.poll() is None
                assert chief.exit_status() == 2 and "no file absent.py" in chief.log()
            assert cleanup.wait(LIMIT) == 0
        finally:
            cleanup.kill()
    eventually(lambda: "Failed" in conditions("clicks-chief"))
    eventually(lambda: not any(host.startswith("clicks-") for host in pending_pods()))


def test_the_longest_name_every_flag_and_text_that_looks_like_something_else():
    texts = ["n", "Y", "off", "1e3", "0o17", "1_0", "1:30", "2026-01-01", "~", "", " a ", "<<"]
    texts += ["=", "NaN", "null", "$", "$(", "a\r\n\tb\n", "\x85\u2028\ufeff\x7f", ODD_TEXT]
    env = {"n": "y", **{f"TEXT_{number}": text for number, text in enumerate(texts)}}
    name = "n" * 54
    flags = ["--name", name, "--gpus", "1", "--ps-memory", "8 GiB", "--worker-vcores", "4"]
    flags += ["--volume", "1e3:/a b", "--volume", "1e3:/$(c)", "--variable-partitioner", "auto"]
    create(manifest("a b/$(c).py:train", *flags, *(f"--env={n}={v}" for n, v in env.items())))

    pod = eventually(lambda: pending_pods().get(f"{name}-worker-1"))
    command, variables = command_and_variables(pod)
    assert command[2] == "a b/$(c).py:train" and env.items() <= variables.items()
    assert json.loads(variables["TF_CONFIG"])["task"] == {"type": "worker", "index": 1}

    policy = api(f"apis/networking.k8s.io/v1/namespaces/default/networkpolicies/{name}-tasks")
    selector = ",".join(map("=".join, policy["spec"]["podSelector"]["matchLabels"].items()))
    eventually(lambda: len(api(f"{PODS}?labelSelector={selector}")["items"]) == 4)
    output_of("kubectl", "delete", "jobs", "--selector", selector, "--cascade=foreground")


def test_the_manuals_patch_reaches_every_job(tmp_path):
    (patch,) = re.findall(r"(?ms)^```yaml\n(# kustomization.yaml\n.*?)^```", PAGE)
    (tmp_path / "kustomization.yaml").write_text(patch)
    (tmp_path / "job.yaml").write_text(manifest("patched.py:train"))
    objects = yaml.safe_load_all(output_of(*CREATE, "-k", tmp_path, "--dry-run=server", "-oyaml"))
    pods = [found["spec"]["template"]["spec"] for found in objects if found["kind"] == "Job"]
    assert [pod["serviceAccountName"] for pod in pods] == ["trainer"] * 3
    assert sum("tolerations" in pod for pod in pods) == 1
