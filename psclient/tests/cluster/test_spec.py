"""Reading cluster specs and TF_CONFIG. Every refusal names its cause."""

import json
import re

import pytest

from psclient.cluster.spec import (
    Task,
    acts_as_chief,
    join_address,
    parse_spec,
    read_tf_config,
    split_address,
    tf_config_is_sparse,
)

CLUSTER = {"worker": ["a:1", "b:1"], "ps": ["c:1"]}
PARSED = {"worker": {0: "a:1", 1: "b:1"}, "ps": {0: "c:1"}}


@pytest.mark.parametrize(
    ("address", "parts"),
    [
        ("localhost:1", ("localhost", 1)),
        ("127.0.0.1:65535", ("127.0.0.1", 65535)),
        ("ps-0.my_job.example:2222", ("ps-0.my_job.example", 2222)),
        ("[::1]:2222", ("::1", 2222)),
    ],
)
def test_an_address_splits_and_joins(address, parts):
    assert split_address(address) == parts
    assert join_address(*parts) == address


@pytest.mark.parametrize(
    "address",
    ["", "a", "a:", ":1", "a:0", "a:65536", "a:x", "::1:1", "grpc://a:1", "a:1\n", b"a:1", 1, None],
)
def test_a_bad_address_is_quoted(address):
    with pytest.raises(ValueError, match=re.escape(f"{address!r} is not an address")):
        split_address(address)


def test_lists_are_numbered_and_a_parsed_spec_parses_to_itself():
    assert parse_spec(CLUSTER) == parse_spec(PARSED) == PARSED


def test_workers_may_have_gaps_and_come_out_in_order():
    spec = parse_spec({**CLUSTER, "worker": {"10": "a:1", 2: "b:1"}})
    assert list(spec["worker"].items()) == [(2, "b:1"), (10, "a:1")]


def test_other_jobs_are_kept():
    spec = parse_spec({**CLUSTER, "chief": ("d:1",), "evaluator": ["e:1"]})
    assert spec == {**PARSED, "chief": {0: "d:1"}, "evaluator": {0: "e:1"}}


@pytest.mark.parametrize(
    ("jobs", "cause"),
    [
        (["a:1"], "maps job names to addresses, but this is ['a:1']"),
        ({"ps": ["a:1"]}, "at least one \"worker\" task, but its jobs with tasks are ['ps']"),
        ({**CLUSTER, "ps": []}, 'at least one "ps" task'),
        ({**CLUSTER, "ps": "c:1"}, "\"ps\" needs a list of addresses, but has 'c:1'"),
        ({**CLUSTER, "ps": None}, '"ps" needs a list of addresses, but has None'),
        ({**CLUSTER, "ps": {0: "c:1", 2: "d:1"}}, "no gap: [0, 2]"),
        ({**CLUSTER, "worker": {-1: "a:1"}}, '"worker" has the task index -1'),
        ({**CLUSTER, "worker": {"x": "a:1"}}, "\"worker\" has the task index 'x'"),
        ({**CLUSTER, "worker": ["a:1", "b"]}, "/job:worker/task:1: 'b' is not an address"),
        ({**CLUSTER, "chief": ["d:1", "e:1"]}, 'one "chief" only'),
        ({**CLUSTER, "chief": {1: "d:1"}}, "with index 0"),
        ({**CLUSTER, "ps": ["b:1"]}, "/job:ps/task:0 and /job:worker/task:1 have the same address"),
    ],
)
def test_a_bad_spec_names_the_cause(jobs, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        parse_spec(jobs)


def test_an_unset_or_blank_tf_config_is_none(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    assert read_tf_config() is None
    monkeypatch.setenv("TF_CONFIG", " \n")
    assert read_tf_config() is None


@pytest.mark.parametrize(
    ("extra", "task"),
    [
        ({}, None),
        ({"task": {}}, None),
        ({"task": {"type": "ps"}}, Task("ps", 0)),
        ({"task": {"type": "worker", "index": 1}}, Task("worker", 1)),
        ({"task": {"type": "worker", "index": "1"}}, Task("worker", 1)),
    ],
)
def test_tf_config_gives_the_cluster_and_the_task(monkeypatch, extra, task):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": CLUSTER, **extra}))
    assert read_tf_config() == (PARSED, task)


@pytest.mark.parametrize(
    ("key", "jobs", "task", "spec"),
    [
        ("cluster", {"ps": ["c:1"]}, Task("ps", 0), {"ps": {0: "c:1"}}),
        ("cluster", {"worker": {"3": "a:1"}}, Task("worker", 3), {"worker": {3: "a:1"}}),
        # Those that follow are what Kubeflow's operator writes with enableDynamicWorker.
        (
            "sparseCluster",
            {"worker": {"2": "a:1"}, "ps": ["c:1", "d:1"]},
            Task("worker", 2),
            {"worker": {2: "a:1"}, "ps": {0: "c:1", 1: "d:1"}},
        ),
        (
            "sparseCluster",
            {"worker": {"1": "a:1"}, "ps": None},
            Task("worker", 1),
            {"worker": {1: "a:1"}},
        ),
        (
            "sparseCluster",
            {"worker": {}, "ps": ["d:1"]},
            Task("ps", 1),
            {"worker": {}, "ps": {1: "d:1"}},
        ),
        ("sparseCluster", {"worker": {}, "ps": []}, Task("evaluator", 0), {"worker": {}, "ps": {}}),
    ],
)
def test_only_a_chief_needs_a_whole_cluster(monkeypatch, key, jobs, task, spec):
    config = {key: jobs, "task": {"type": task.job, "index": task.index}, "environment": "cloud"}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert read_tf_config() == (spec, task) and tf_config_is_sparse() == (key == "sparseCluster")


@pytest.mark.parametrize(
    ("leader", "chief"),
    [({}, ("worker", 0)), ({"chief": ["d:1"]}, ("chief", 0)), ({"master": ["d:1"]}, ("master", 0))],
)
def test_one_task_acts_as_the_chief(leader, chief):
    spec = parse_spec({**CLUSTER, "evaluator": ["e:1"], **leader})
    tasks = [Task(job, index) for job in spec for index in spec[job]]
    assert [task for task in tasks if acts_as_chief(spec, task)] == [chief]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{'cluster': {}}", "double quotes"),
        ([], 'JSON object with a "cluster" key'),
        (CLUSTER, 'JSON object with a "cluster" key'),
        ({"sparseCluster": []}, "maps job names to addresses"),
        ({"cluster": {"chief": ["a:1"]}, "task": {"type": "chief"}}, 'at least one "worker"'),
        ({"cluster": None}, "maps job names to addresses"),
        ({"cluster": {"worker": ["a:1"]}}, 'at least one "ps"'),
        ({"cluster": CLUSTER, "task": "worker"}, '"task" must look like'),
        ({"cluster": CLUSTER, "task": {"index": 0}}, '"task" must look like'),
        ({"cluster": CLUSTER, "task": {"type": "ps", "index": -1}}, '"task" must look like'),
    ],
)
def test_a_malformed_tf_config_names_the_cause_and_is_quoted(monkeypatch, config, cause):
    text = config if isinstance(config, str) else json.dumps(config)
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match=f"^TF_CONFIG is malformed: .*{cause}") as caught:
        read_tf_config()
    assert str(caught.value).endswith(text)
