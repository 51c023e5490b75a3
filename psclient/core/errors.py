"""The errors that the scheduler raises. `psclient.errors` publishes them."""


class InputError(RuntimeError):
    """A function did not run, because making one of its arguments failed.

    It is raised for a function that was given a failed `RemoteValue`, or a per-worker dataset or
    other value that could not be built. `__cause__` is the original error. Fix that, make the
    argument again, and schedule the function again.
    """


class WorkerLostError(RuntimeError):
    """A function was given up, because `max_attempts` workers were lost while they ran it.

    The function itself probably kills its workers, for example by using too much memory. The
    message says how the last one was lost, so read that worker's log. If your machines are just
    preempted very often, give the `Client` a higher `max_attempts`.
    """


class NoMatchingWorkerError(RuntimeError):
    """No worker in the cluster can run a function, because of the worker or resources it needs.

    Scheduling raises it at once. A queued function fails with it if the last suitable worker is
    removed. The message names what is lacking and what each worker has. Ask for less, pass smaller
    arguments, or add a worker that has enough.
    """


def input_error(cause: BaseException) -> InputError:
    """Makes the `InputError` for a failed argument. Its cause is always the original error."""
    if isinstance(cause, InputError) and cause.__cause__ is not None:
        cause = cause.__cause__
    error = InputError(f"An argument of this function failed: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def closed_error() -> RuntimeError:
    """Makes the error for any use of a client that has been closed."""
    return RuntimeError("This client is closed. Make a new psclient.Client to carry on.")
