"""The tokens of this process: where they come from, and what is sent in their place.

A token that the user has *given* is the only one. Otherwise a process has two. The *made* token is
for the clusters that it starts, and the *stored* one is for servers that something else has
started. It shows both to every server, because TensorFlow fixes what it sends at its first
connection, when it is not known which servers will follow.
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import os
from collections.abc import Mapping
from pathlib import Path

VARIABLE = "PSCLIENT_TOKEN"
FILE_VARIABLE = "PSCLIENT_TOKEN_FILE"
_MADE_VARIABLE = "PSCLIENT_MADE_TOKEN"  # so that a program's child processes reach its clusters
_MOST_BYTES = 4096

ADVICE = (
    f"Set {VARIABLE} to the same secret text in the client and in every task, or set "
    f"{FILE_VARIABLE} to a file that holds it."
)
PROOF_PREFIX = "psclient-proof/"

_made: dict[int, str] = {}  # by process, since a fork that comes first is another job


def new() -> str:
    """Returns a token that nobody can guess."""
    return os.urandom(32).hex()


def given(env: Mapping[str, str] = os.environ) -> str | None:
    """Returns the token that the user has set in `env`, if there is one."""
    if env.get(VARIABLE):
        return _checked(os.fsencode(env[VARIABLE]), VARIABLE)
    if not (path := env.get(FILE_VARIABLE)):
        return None
    try:
        return _read(Path(path).expanduser())
    except OSError as error:  # the path is left out, since it may be the token by mistake
        raise type(error)(f"Cannot read the file in {FILE_VARIABLE}: {error.strerror}.") from None


def for_own_clusters() -> str:
    """Returns the token of the clusters that this process starts and then uses."""
    if token := given():
        return token
    if not os.environ.get(_MADE_VARIABLE):
        os.environ[_MADE_VARIABLE] = _made.setdefault(os.getpid(), new())  # threads may race
    return os.environ[_MADE_VARIABLE]


def shared(env: Mapping[str, str] = os.environ) -> str:
    """Returns the token for processes that something else has started. It may store a new one."""
    if token := given(env):
        return token
    try:
        path = _stored_path(env)
        try:
            return _read_stored(path)
        except (FileNotFoundError, NotADirectoryError):
            _store(path)
        return _read_stored(path)
    except (OSError, RuntimeError) as error:  # the second is for a user with no home
        raise PermissionError(
            f"psclient has no token, since it cannot keep one in your configuration folder "
            f"({error}). {ADVICE}"
        ) from None


def require_shared() -> None:
    """Raises unless another process can have a token of this one: as `shared`, or as its parent."""
    if given() or not os.environ.get(_MADE_VARIABLE):
        shared()
    held(store=True)


def held(*, store: bool = False) -> list[str]:
    """Returns all the tokens of this process. With `store`, a stored one is made if it can be."""
    if token := given():
        return [token]
    found = [for_own_clusters()]
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # `origin` then says why
        found.append(shared() if store else _read_stored(_stored_path(os.environ)))
    return found


def origin() -> str:
    """Returns a sentence that says where this process gets its token, for an error."""
    if name := next(filter(os.environ.get, (VARIABLE, FILE_VARIABLE)), None):
        return f"This process has its token from {name}."
    try:
        shared()
    except (PermissionError, ValueError) as error:
        return str(error).removesuffix(ADVICE).strip()
    return f"This process has its token from {_stored_path(os.environ)}."


def delivered(env: Mapping[str, str], token: str) -> dict[str, str]:
    """Returns the variables for tasks: `env`, and `token` unless `env` gives a token itself."""
    if env.get(VARIABLE) or env.get(FILE_VARIABLE):
        return {VARIABLE: "", **env}  # an inherited one would count before the file
    return {**env, VARIABLE: token}


def derive(token: str, *purpose: object) -> str:
    """Returns a secret for one purpose, from which neither `token` nor any other follows."""
    return hmac.new(token.encode(), ascii(purpose).encode(), "sha256").hexdigest()


def proof(token: str) -> str:
    """Returns the word by which a connection shows a gate that it has `token`."""
    return PROOF_PREFIX + derive(token, "gate")


def proofs(*, store: bool = False) -> list[str]:
    """Returns the proof of each token of `held`."""
    return [*map(proof, held(store=store))]


def matches(shown: object, secret: str) -> bool:
    """Returns whether a caller has shown `secret`, in a time that tells it nothing more."""
    return isinstance(shown, str) and hmac.compare_digest(ascii(shown), ascii(secret))


def _stored_path(env: Mapping[str, str]) -> Path:
    folder = Path(env.get("XDG_CONFIG_HOME", ""))
    return (folder if folder.is_absolute() else Path.home() / ".config") / "psclient" / "token"


def _store(path: Path) -> None:
    """Makes the file whole or not at all. Of processes that try at once, the first one wins."""
    import tempfile  # a gate has no need of it, and starts sooner without

    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # only its owner may read it
        print(new(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


@functools.cache  # a job keeps its token if the file is deleted
def _read_stored(path: Path) -> str:
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"others may know the one in {path}, so delete that file")
    return _read(path)


@functools.cache  # a job keeps its token if the file changes
def _read(path: Path) -> str:
    with path.open("rb") as file:
        return _checked(file.read(_MOST_BYTES + 1), str(path))


def _checked(content: bytes, source: str) -> str:
    """Returns a token without the white space that an editor or `echo` has put round it."""
    token = content.decode("utf-8-sig", "surrogateescape").strip()
    if not token:
        raise ValueError(f"The token in {source} is empty.")
    if len(content) > _MOST_BYTES or not token.isprintable():
        raise ValueError(
            f"The token in {source} must be one line of UTF-8 text, of at most {_MOST_BYTES} bytes."
        )
    return token
