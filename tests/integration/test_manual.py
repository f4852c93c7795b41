"""The Python code blocks of README.md and docs/ run without errors."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

PROJECT_DIRECTORY = Path(__file__).parents[2]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# A recipe for one of these libraries runs only where the library is installed.
CLIENT_IMPORT_PATTERN = re.compile(r"^(?:from|import) (imblearn|pyod|umap|scanpy)\b", re.MULTILINE)
PAGES_WITH_CODE = [
    page
    for page in [PROJECT_DIRECTORY / "README.md", *sorted(PROJECT_DIRECTORY.glob("docs/*.md"))]
    if CODE_BLOCK_PATTERN.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_code_blocks_of_a_page_run_in_one_namespace(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(PROJECT_DIRECTORY / "examples" / "data", "examples/data")
    monkeypatch.setenv("MPLBACKEND", "agg")
    text, namespace = page.read_text("utf-8"), {"__name__": "manual"}
    for block in CODE_BLOCK_PATTERN.finditer(text):
        if any(find_spec(name) is None for name in CLIENT_IMPORT_PATTERN.findall(block[1])):
            continue
        # The padding makes the line numbers in a traceback match those of the page.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], page, "exec"), namespace)
