"""The manual's examples run, and its API page is complete."""

import inspect
import re
from pathlib import Path

import pytest

import psclient
from psclient.tests.support import run_python

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run_as_one_program(page, tmp_path):
    script = tmp_path / "page.py"  # a file, because AutoGraph reads the source
    script.write_text("\n".join([*BLOCK.findall(page.read_text()), "print('the end')"]))
    out = run_python(
        "import runpy, sys; runpy.run_path(sys.argv[1])", script, env={"TMPDIR": str(tmp_path)}
    )
    assert out.endswith("the end\n")


def test_the_api_page_has_every_public_name_and_default():
    page = (ROOT / "docs/api.md").read_text()
    names = list(psclient.__all__)
    for kind in ("Client", "RemoteValue", "LocalCluster", "ShardedDataset", "Checkpointer"):
        names += [name for name in dir(getattr(psclient, kind)) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []
    for name, parameter in inspect.signature(psclient.Client.__init__).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            assert f"| `{name}` | `{parameter.default}` |" in page
