"""`PYTHONPATH`, through which a task's process finds the same modules as its parent."""

from __future__ import annotations

import os
import site
from pathlib import Path


def hide_own_python_from_children() -> None:
    """Takes this interpreter's own directories out of `PYTHONPATH`. `sys.path` keeps them.

    This interpreter finds them unasked. Any other Python that a task starts, such as that of
    `gsutil`, would crash on a standard library that is not its own.
    """
    library, packages = Path(os.__file__).parent, [*site.getsitepackages(), site.USER_SITE]
    kept = [
        entry
        for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if entry not in packages and not Path(entry).is_relative_to(library)
    ]
    os.environ["PYTHONPATH"] = os.pathsep.join(kept)
