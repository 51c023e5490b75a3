"""The errors that scheduling itself gives rise to. `psclient.errors` publishes them."""


class InputError(RuntimeError):
    """A closure could not run because one of its arguments failed to be made.

    `__cause__` is the error of the closure or per-worker resource that made the argument.
    """


class WorkerLostError(RuntimeError):
    """A closure lost `max_attempts` workers, so it is probably what kills them."""


class NoMatchingWorkerError(RuntimeError):
    """No member of the cluster can meet a closure's `worker` or `resources`.

    The message names what is lacking, and says what each worker has.
    """


def input_error(cause: BaseException) -> InputError:
    """Blames `cause`, or what caused it in turn, so that a long chain stays one link deep."""
    if isinstance(cause, InputError) and cause.__cause__ is not None:
        cause = cause.__cause__
    error = InputError(f"An argument of this function failed: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def closed_error() -> RuntimeError:
    return RuntimeError("This client is closed. Make a new psclient.Client to carry on.")
