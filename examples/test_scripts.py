"""The examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from psclient.tests.support import tensorflow_is_before

pytestmark = pytest.mark.slow


def demo(*args, script="movielens.py"):
    command = [sys.executable, Path(__file__).with_name(script), *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


def test_the_demo_trains_with_none_of_tensorflows_log_lines(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    rows = [f"{n % 20},{n % 23},{1 + n % 20 // 4}\n" for n in range(460)]
    (tmp_path / "ratings.csv").write_text("user,movie,rating\n" + "".join(rows))
    run = demo("--ratings", tmp_path / "ratings.csv")
    assert run.returncode == 0, run.stderr
    rmse, baseline = re.search(r"RMSE: ([\d.]+) .* gives ([\d.]+)", run.stdout).groups()
    assert float(rmse) < float(baseline)
    if not tensorflow_is_before(2, 21):  # which ignores TF_CPP_MIN_LOG_LEVEL in part
        assert not re.search(r"WARNING|INFO|\.cc:\d+", run.stdout + run.stderr)


def test_the_keras_version_reaches_its_target_and_saves_its_model(tmp_path):
    run = demo("--save", tmp_path / "model.keras", script="movielens_keras.py")
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"Held-out RMSE: ([\d.]+)", run.stdout)[1]) <= 0.90
    assert (tmp_path / "model.keras").stat().st_size > 1 << 20


def test_a_file_that_cannot_be_read_gives_a_message(tmp_path):
    run = demo("--ratings", tmp_path / "absent.csv")
    assert run.returncode == 1 and "absent.csv" in run.stderr and "Traceback" not in run.stderr


def test_the_sweep_cancels_its_losers():
    run = demo(script="sweep.py")
    assert run.returncode == 0, run.stderr
    cancelled = re.findall(r"Rate (\S+) has .*: (\d+) steps cancelled", run.stdout)
    assert [rate for rate, _ in cancelled] == ["10", "0.0001", "0.001"]
    assert int(cancelled[0][1]) > 0 and "Rate 0.01 wins" in run.stdout


@pytest.mark.parametrize("tables", [["--max-rows=1000"], ["--max-rows=2000", "--dynamic"]])
def test_the_click_model_finds_the_planted_signal(tables):
    run = demo("--examples", "30000", "--epochs", "3", *tables, script="clicks.py")
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"Held-out AUC: ([\d.]+)", run.stdout)[1]) >= 0.65


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "No file matches .*day.tsv"), ("1,2,3\n", "day.tsv, line 1, has 3 fields")],
)
def test_a_wrong_click_file_gives_a_message(tmp_path, monkeypatch, text, message):
    import clicks

    if text:
        (tmp_path / "day.tsv").write_text(text)
    monkeypatch.setattr(sys, "argv", ["clicks.py", *[str(tmp_path / "day.tsv")] * 2])
    with pytest.raises(SystemExit, match=message):
        clicks.main()


def test_a_server_with_no_psclient_follows_the_files_that_arrive():
    run = demo("--hours", "3", "--examples", "15000", script="fresh_clicks.py")
    assert run.returncode == 0, run.stderr
    found = re.findall(r"Version 1, change (\d): AUC ([\d.]+)", run.stdout)
    assert [change for change, _ in found] == ["0", "1", "2"]
    assert float(found[-1][1]) > max(0.62, float(found[0][1]))
