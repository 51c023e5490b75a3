"""`ProgramEnd` agrees with the real exit status, or else knows of no success."""

import pytest

from psclient.tests.support import LIMIT, python

HEADER = """
import atexit, sys
from psclient.program_end import ProgramEnd

def watch(closely=False):
    end = ProgramEnd()
    if closely:
        end.follow_closely()
    atexit.register(lambda: print(end.succeeded()))
"""


@pytest.mark.parametrize(
    ("script", "status", "succeeded"),
    [
        ("watch()", 0, True),
        ("watch(); sys.exit()", 0, True),
        ("watch(); sys.exit(0)", 0, True),
        ("watch(); sys.exit(1)", 1, False),
        ("watch(); sys.exit('')", 1, False),
        ("watch(); raise SystemExit(3)", 3, False),
        ("watch(); 1 / 0", 1, False),
        ("watch()\ntry: sys.exit(1)\nexcept SystemExit: pass", 0, True),
        ("watch()\ntry: sys.exit(0)\nfinally: 1 / 0", 1, False),
        ("watch()\ntry: raise SystemExit(2)\nfinally: len('')", 2, False),
        ("sys.exit(watch() or 1)", 1, False),
        ("sys.exit(watch())", 0, True),
        ("raise SystemExit(watch())", 0, True),
        ("watch(); raise SystemExit(0)", 0, True),
        ("watch(); raise SystemExit(1 + 0)", 1, False),
        ("from absl import app; app.run(lambda _: watch())", 0, True),
        ("from absl import app; app.run(lambda _: watch() or 2)", 2, False),
        ("try: sys.exit(watch())\nfinally: raise SystemExit(4)", 4, False),
        ("def main():\n  watch()\n  sys.exit(bool(sys.gettrace()))\nmain()", 0, True),
        ("sys.exit(watch(True))", 0, True),
        ("sys.exit(watch(True) or 1)", 1, False),
        ("watch(True); raise SystemExit", 0, True),
    ],
)
def test_endings(script, status, succeeded):
    with python(HEADER + script) as process:
        assert process.communicate(timeout=LIMIT)[0] == f"{succeeded}\n"
    assert process.returncode == status
