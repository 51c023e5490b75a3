"""The manual's examples run, it builds, and its API page is current."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from psclient import cli
from psclient.tests.support import run_python

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?ms)(?<!<!-- needs an engine -->\n)^```python\n(.*?)^```")
COMMAND = re.compile(r"psclient (run|serve|manifest)\b")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The examples of the API page each run alone, in test_docstring_examples.py.
PROGRAMS = [page for page in PAGES if page.name != "api.md" and BLOCK.search(page.read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("page", PROGRAMS, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_as_one_program(page, tmp_path):
    if "MultiOptimizer" in "".join(BLOCK.findall(page.read_text())):
        pytest.importorskip("keras", "3.15")
    script = tmp_path / "page.py"  # a file, because AutoGraph reads the source
    script.write_text("\n".join([*BLOCK.findall(page.read_text()), "print('the end')"]))
    out = run_python(
        "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')",
        script,
        env={"TMPDIR": str(tmp_path)},
    )
    assert out.endswith("the end\n")


def test_the_api_page_is_what_the_docstrings_say():
    page = runpy.run_path(str(ROOT / "tools/api_page.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text() == page + "\n", "Run `make docs`."


def test_the_manual_builds_with_no_warning(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert build.returncode == 0 and "WARNING" not in build.stderr, build.stderr


def test_every_psclient_command_is_one_that_it_takes():
    lines = [line for page in PAGES for line in page.read_text().replace("\\\n", "").splitlines()]
    commands = [
        shlex.split(line.split(" > ")[0], comments=True) for line in lines if COMMAND.match(line)
    ]
    assert commands and all(cli._parser().parse_args(command[1:]) for command in commands)
