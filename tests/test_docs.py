"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from minigrad.onnx_frontend.registry import LOWERINGS

ROOT = Path(__file__).parent.parent
RUNNABLE = ["README.md", "docs/ops.md", "docs/fuse.md", "docs/training.md", "docs/onnx.md"]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))]

EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"^```.*?^```$|`[^`\n]*`", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)")


@pytest.mark.kernels
@pytest.mark.parametrize("page", RUNNABLE)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks share one namespace and hold their own asserts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(LOWERINGS, ("com.example", "Roll"), [])  # which an example registers
    text = (ROOT / page).read_text(encoding="utf-8")
    examples = list(EXAMPLE.finditer(text))
    assert examples, f"{page} has no Python example"
    namespace = {"__name__": "__main__"}
    for example in examples:
        padding = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback gives the page's line numbers
        exec(compile(padding + example[1], ROOT / page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_point_to_files(page):
    path = ROOT / page
    links = map(urlsplit, LINK.findall(CODE.sub("", path.read_text(encoding="utf-8"))))
    targets = [unquote(link.path) for link in links if link.path and not link.scheme and not link.netloc]
    assert [target for target in targets if not (path.parent / target).exists()] == []
