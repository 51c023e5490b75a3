"""Finding out, while the interpreter exits, whether the program's exit status is 0.

Python does not tell an `atexit` function. So this looks at how the program's outermost frame
ended, and at the `SystemExit` that ended it, if that has been seen.
"""

from __future__ import annotations

import dis
import functools
import sys
import threading
from types import FrameType
from typing import Any, NoReturn


class ProgramEnd:
    """Watches how the main thread ends, from now until `close`.

    It wraps `sys.exit`, which costs nothing. That misses `raise SystemExit`, and also a
    `sys.exit(main())` whose `main` has begun already. `follow_closely` sees those too.
    """

    def __init__(self) -> None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and frame.f_back:
            frame = frame.f_back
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
        in_main_thread = threading.current_thread() is threading.main_thread()
        if self._outermost and in_main_thread and not sys.gettrace():
            self._outermost.f_trace = self._trace
            sys.settrace(_ignore_call)

    def succeeded(self) -> bool:
        """Returns whether the exit status is known to be 0. Only an `atexit` function can ask."""
        if not (frame := self._outermost) or hasattr(sys, "last_value"):  # an uncaught error
            return False
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            return True
        return self._last_error is not None and is_clean_exit(self._last_error)

    def close(self) -> None:
        if sys.exit is self._noted_exit:
            sys.exit = self._plain_exit
        if sys.gettrace() is _ignore_call:
            sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, detail: Any) -> Any:
        if event == "exception":  # with no traceback, which would keep every frame's values
            error = detail[1]
            self._last_error = SystemExit(error.code) if isinstance(error, SystemExit) else None
        return self._trace


def is_clean_exit(error: BaseException) -> bool:
    """Returns whether `error` ends a program with status 0."""
    return isinstance(error, SystemExit) and (error.code is None or error.code == 0)


def _ignore_call(frame: FrameType, event: str, detail: Any) -> None:
    """The global trace function, without which Python calls no frame's own."""
