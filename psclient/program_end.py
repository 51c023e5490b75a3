"""Finding out, while the interpreter exits, whether the program's exit status is 0.

Python does not tell an `atexit` function. So this looks at how the program's outermost frame
ended, and at the `SystemExit` that ended it, if that has been seen.
"""

from __future__ import annotations

import dis
import functools
import sys
import threading
import weakref
from types import FrameType
from typing import Any, NoReturn


class ProgramEnd:
    """Watches how the main thread ends, from now until `close`.

    It wraps `sys.exit`, which costs nothing. A `sys.exit(main())` whose `main` has begun already
    has the plain function, so the rest of that statement is traced when `main` returns. Both miss a
    `raise SystemExit` within a function, which only `follow_closely` sees.
    """

    def __init__(self) -> None:
        self._closed = self._follows_closely = False
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and (caller := frame.f_back):
            if not frame.f_trace and {"exit", "SystemExit"} & {*caller.f_code.co_names}:
                # Python never calls this while it is not tracing, and drops it with the frame.
                frame.f_trace = marker = functools.partial(_ignore_call)
                weakref.finalize(marker, self._follow_statement, caller).atexit = False
            frame = caller
        self._outermost = frame
        self._last_error: BaseException | None = None
        self._plain_exit = plain_exit = sys.exit

        @functools.wraps(plain_exit)
        def noted_exit(status: Any = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                self._last_error = SystemExit(status)
            plain_exit(status)

        self._noted_exit = sys.exit = noted_exit

    def follow_closely(self) -> None:
        """Notes each exception that reaches the outermost frame, unless a debugger is tracing.

        It makes the main thread's Python code slower, so it is for when the training is over.
        """
        if self._outermost and _may_trace():
            self._follows_closely = True
            self._outermost.f_trace = self._trace
            sys.settrace(_ignore_call)

    def succeeded(self) -> bool:
        """Returns whether the exit status is known to be 0. Only an `atexit` function can ask."""
        if not (frame := self._outermost) or hasattr(sys, "last_value"):  # an uncaught error
            return False
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            return True
        if _raises_a_clean_exit(frame):
            return True
        return self._last_error is not None and is_clean_exit(self._last_error)

    def close(self) -> None:
        self._closed = True
        if sys.exit is self._noted_exit:
            sys.exit = self._plain_exit
        if sys.gettrace() is _ignore_call:
            sys.settrace(None)

    def _follow_statement(self, frame: FrameType) -> None:
        """Notes an exception that the frame's current statement raises."""

        def trace(frame: FrameType, event: str, detail: Any) -> None:
            if event == "exception":
                self._trace(frame, event, detail)
                self.follow_closely()  # in case another exception takes its place
            elif not self._follows_closely:
                sys.settrace(None)

        is_running = sys._getframe(1).f_back is frame  # a traceback can delay this call
        if is_running and not self._closed and not sys.gettrace() and _may_trace():
            frame.f_trace = trace
            sys.settrace(_ignore_call)

    def _trace(self, frame: FrameType, event: str, detail: Any) -> Any:
        if event == "exception":  # with no traceback, which would keep every frame's values
            error = detail[1]
            self._last_error = SystemExit(error.code) if isinstance(error, SystemExit) else None
        return self._trace


def is_clean_exit(error: BaseException) -> bool:
    """Returns whether `error` ends a program with status 0."""
    return isinstance(error, SystemExit) and (error.code is None or error.code == 0)


def _raises_a_clean_exit(frame: FrameType) -> bool:
    """Returns whether a frame has ended at `raise SystemExit` or `raise SystemExit(0)`."""
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    loaded = [each.argval for each in done if each.opname.startswith("LOAD_")][-2:]
    is_clean = loaded[-1:] == ["SystemExit"] or loaded in (["SystemExit", 0], ["SystemExit", None])
    return is_clean and done[-1].opname == "RAISE_VARARGS"


def _may_trace() -> bool:
    """Returns whether this is the main thread, and no debugger is tracing it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return in_main_thread and sys.gettrace() in (None, _ignore_call)


def _ignore_call(frame: FrameType, event: str, detail: Any) -> None:
    """The global trace function, without which Python calls no frame's own."""
