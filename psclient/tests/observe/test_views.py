"""The status, progress, metrics, trace and log."""

import gc
import json
import logging
import os
import re
import signal
import time
import urllib.error
import urllib.parse
import urllib.request

import pytest
import tensorflow as tf
from prometheus_client.parser import text_string_to_metric_families

from psclient.cluster.gate import tokens
from psclient.tests.models import partitioner
from psclient.tests.support import (
    Latch,
    freeze_process,
    in_background,
    run_python,
    tensorflow_is_before,
    until,
    until_live,
)

MARKUP = "<img src=x onerror=alert(1)>[bold]\x1b[2J"
one = tf.function(lambda *ignored: tf.constant(1))


def fail():
    tf.debugging.Assert(tf.timestamp() < 0, [MARKUP])


fail.__name__ = MARKUP


@pytest.fixture
def busy(connect, cluster):
    """A client with closures in every state, and the latch that holds two of them."""
    client = connect(cluster, on_error="continue", variable_partitioner=partitioner(2))
    client.fetch([client.schedule(one, worker=0) for _ in range(5)])
    client.schedule(tf.function(fail), worker=1).exception()
    latch = Latch(client)
    running, _ = latch.occupy(2)
    client.schedule(one, (running,)), client.schedule(one), client.schedule(one).cancel()
    return client, latch


def test_status(busy):
    client, latch = busy
    before = client.status().ps
    with client.strategy.scope():
        table = tf.Variable(tf.zeros([100, 10]))
    status = client.status()
    counts = status.queued, status.waiting, status.inflight
    assert (*counts, status.finished, status.failed, status.cancelled) == (2, 1, 2, 5, 1, 1)
    first, second = status.workers.values()
    assert (first.steps, first.function, first.last_error) == (5, "wait", None)
    assert first.rate > 0 == second.rate and second.last_error.startswith(MARKUP)
    assert sum(ps.variables for ps in before.values()) == 3
    assert [ps.bytes - before[index].bytes for index, ps in status.ps.items()] == [2000, 2000]
    assert min(vars(status.timers).values()) > 0

    assert re.search(r"(?m)^ *0 +127.0.0.1:\d+ +live +5 .* wait$", str(status))
    assert "[bold]" in str(status) and "\x1b" not in str(status)
    assert "&lt;img" in status._repr_html_() and "<img" not in status._repr_html_()
    del table
    gc.collect()
    assert client.status().ps == before


def get(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers=headers), timeout=30) as response:
        return response.read().decode()


def test_the_metrics_agree_with_the_status(busy):
    client, _ = busy
    url = client.dashboard()
    assert url.startswith("http://127.0.0.1:") and client.dashboard() == url
    families = text_string_to_metric_families(get(url + "metrics"))
    metrics = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    status = client.status()
    separate = {
        s: metrics["psclient_unsettled_closures", s] for s in ("ready", "waiting", "inflight")
    }
    assert separate == {"ready": 1, "waiting": 1, "inflight": 2}
    for state in "finished", "failed", "cancelled":
        assert metrics["psclient_closures_ended_total", state] == getattr(status, state)
    for name, seconds in vars(status.timers).items():
        assert metrics["psclient_seconds_total", name] == pytest.approx(seconds)
    assert metrics["psclient_worker_steps_total", "0"] == 5 == 5 * metrics["psclient_ps_up", "1"]
    assert metrics["psclient_ps_bytes", "0"] == status.ps[0].bytes

    shown = {"lanes", "rate", "depth", "problems"}
    assert shown <= json.loads(get(url + "now.json")).keys()

    with pytest.raises(urllib.error.HTTPError, match="403"):
        get(url, Host="elsewhere.example")
    root = url.rsplit("/", 2)[0]
    for path, bearer in ("/", ""), ("/metrics", "Bearer another"), ("/é/", "Bearer é"):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            get(root + urllib.parse.quote(path), Authorization=bearer)
    token = tokens.for_own_clusters()
    assert "psclient_ps_up" in get(f"{root}/metrics", Authorization=f"Bearer {token}")
    assert get(url.rstrip("/")) == get(url) and token not in url
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(url + "dashboard.py")
    client.close()
    with pytest.raises(urllib.error.URLError, match="refused"):
        get(url)


def test_rates_count_the_calls_that_the_journal_has_dropped(solo, monkeypatch):
    monkeypatch.setattr("psclient.core.journal._CALLS_KEPT", 20)  # as at 2,000 calls a second
    monkeypatch.setattr("psclient.observe.history._RATE_SECONDS", 1000)
    client = solo(fuse=False)
    client.fetch([client.schedule(one) for _ in range(200)])
    before = time.perf_counter() - client._queue.journal.began
    rate = client.status().workers[0].rate
    after = time.perf_counter() - client._queue.journal.began
    assert len(client._queue.journal.calls) == 20 and rate * before <= 200 <= rate * after


def test_the_status_does_not_wait_for_a_frozen_ps(client, cluster):
    url = client.dashboard()
    until(lambda: 'psclient_ps_cpu_seconds_total{ps="0"}' in get(url + "metrics"))
    freeze_process(pid := cluster.pid("ps", 0))
    try:
        client.diagnose(), get(url + "metrics"), get(url + "now.json")
        assert client.status().ps[0].state == "live"  # so nothing waited for it to be given up
    finally:
        os.kill(pid, signal.SIGCONT)


def test_progress_in_plain_lines_and_on_a_terminal(busy, capsys, monkeypatch):
    client, latch = busy
    joining, printed = in_background(lambda: client.join(progress=True)), []
    until(lambda: printed.append(capsys.readouterr().err) or "0/4 closures" in "".join(printed))
    latch.open()
    joining.result(60)
    assert re.search(
        r"4/4 closures, [\d.,]+ a second, done in [\d.]+ s\n$", capsys.readouterr().err
    )

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")  # for rich 13
    client.join(progress=True)
    assert "\x1b[" in capsys.readouterr().err


def test_the_trace_and_the_log_mark_faults_and_cancellations(servers, connect, tmp_path, caplog):
    caplog.set_level(logging.INFO, "absl")
    client = connect(servers.cluster(workers=2))
    client.fetch([client.schedule(one) for _ in range(50)])
    latch = Latch(client)
    (value,) = latch.occupy()
    victim = value.worker
    servers.restart("worker", victim)
    until(lambda: latch.arrivals.numpy() == 2)
    until_live(client, 0, 1)
    value.cancel()
    client.remove_worker(victim)
    client.join()

    said = [r.getMessage() for r in caplog.records if "psclient" in r.pathname]
    changes = [re.sub(r"^\S+ at \S+ ", "", line) for line in said if f"/task:{victim} at" in line]
    assert len(said) == 6 and [change.split()[-1] for change in changes] == [
        *("joined.", "elsewhere.", "back.", "leaving.", "left.")
    ]
    client.export_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert all({"name", "ph", "pid", "tid", "ts"} <= event.keys() for event in events)
    calls = [event for event in events if event["ph"] == "X" and event["cat"] == "call"]
    assert sum(call["args"]["steps"] for call in calls) == 50
    events = {event["name"] for event in events if event["ph"] == "i"}
    assert events == {"change", "fault", "call lost", "cancellation", "call cancelled"}


@pytest.mark.slow
@pytest.mark.skipif(tensorflow_is_before(2, 21), reason="it ignores TF_CPP_MIN_LOG_LEVEL in part")
def test_start_up_is_quiet():
    script = """if True:
        import os, psclient, tensorflow as tf
        os.dup2(1, 2)
        with psclient.Client() as client:
            client.schedule(tf.function(tf.timestamp)).fetch()
    """
    assert run_python(script) == ""
