"""Where a process gets its tokens."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from psclient.cluster.gate import tokens
from psclient.tests.support import run_python


@pytest.fixture(autouse=True)
def stored(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for name in "PSCLIENT_TOKEN", "PSCLIENT_TOKEN_FILE", "PSCLIENT_MADE_TOKEN":
        monkeypatch.setenv(name, "")
    return tmp_path / "psclient" / "token"


def test_a_stored_token_is_made_once_and_only_its_owner_can_read_it(stored, tmp_path):
    script = (
        "import os; os.umask(0)\nfrom psclient.cluster.gate import tokens; print(tokens.shared())"
    )
    with ThreadPoolExecutor(4) as pool:
        assert {*pool.map(run_python, [script] * 4)} == {stored.read_text()}
    assert [stat.S_IMODE(path.stat().st_mode) for path in (stored, stored.parent)] == [0o600, 0o700]
    assert os.listdir(stored.parent) == ["token"] and len(stored.read_text()) > 32


def test_own_clusters_need_no_file_and_do_not_get_the_stored_token(stored):
    assert tokens.held() == [made := tokens.for_own_clusters()] and not stored.exists()
    assert tokens.held(store=True) == [made, stored.read_text().strip()]
    assert tokens.for_own_clusters() == made != tokens.shared()


def test_a_process_keeps_a_stored_token_that_is_deleted(stored):
    before = tokens.held(store=True)
    stored.unlink()
    assert tokens.held() == tokens.held(store=True) == before and not stored.exists()


def test_a_given_token_is_the_only_one(stored, tmp_path):
    tokens.held(store=True)
    (tmp_path / "mine").write_text("from a file")
    os.environ["PSCLIENT_TOKEN_FILE"] = str(tmp_path / "mine")
    assert tokens.held() == [tokens.shared()] == [tokens.for_own_clusters()] == ["from a file"]
    os.environ["PSCLIENT_TOKEN"] = 'é, "quoted" = odd'
    assert tokens.held() == ['é, "quoted" = odd'] and "odd" not in tokens.proofs()[0]


@pytest.mark.parametrize("content", [b"abc\n", b"abc\r\n", b"\xef\xbb\xbfabc", b"\n  abc \n\n"])
def test_a_file_as_editors_save_it(tmp_path, content):
    (tmp_path / "mine").write_bytes(content)
    assert tokens.given({"PSCLIENT_TOKEN_FILE": str(tmp_path / "mine")}) == "abc"


@pytest.mark.parametrize(
    "content", [b"", b" \n", b"hush\nhush", "hush".encode("utf-16"), b"hush\xff", b"hush" * 2000]
)
def test_a_file_that_has_no_token_is_refused_and_not_quoted(tmp_path, content):
    (tmp_path / "mine").write_bytes(content)
    with pytest.raises(ValueError, match="mine (is empty|must be one line)") as caught:
        tokens.given({"PSCLIENT_TOKEN_FILE": str(tmp_path / "mine")})
    assert "hush" not in str(caught.value)


def test_a_token_in_the_wrong_variable_is_not_quoted():
    with pytest.raises(FileNotFoundError, match="in PSCLIENT_TOKEN_FILE") as caught:
        tokens.given({"PSCLIENT_TOKEN_FILE": "hush"})
    assert "hush" not in str(caught.value)


def test_a_stored_token_that_others_can_read_is_not_used(stored):
    stored.parent.mkdir()
    stored.write_text("known")
    stored.chmod(0o644)
    with pytest.raises(PermissionError, match="others may know.*PSCLIENT_TOKEN"):
        tokens.require_shared()
    assert "known" not in tokens.held(store=True) and "others may know" in tokens.origin()


def test_without_a_home_only_a_server_that_nobody_could_reach_is_refused(stored):
    stored.parent.touch()
    with pytest.raises(PermissionError, match="cannot keep one.*Set PSCLIENT_TOKEN"):
        tokens.require_shared()
    assert len(tokens.held(store=True)) == 1
    tokens.require_shared()  # as in a child, which has inherited that one


def test_tasks_get_the_token_unless_their_variables_name_one():
    assert tokens.delivered({"A": "1"}, "t") == {"A": "1", "PSCLIENT_TOKEN": "t"}
    assert tokens.delivered({"PSCLIENT_TOKEN": "mine"}, "t") == {"PSCLIENT_TOKEN": "mine"}
    assert not tokens.delivered({"PSCLIENT_TOKEN_FILE": "/mine"}, "t")["PSCLIENT_TOKEN"]
