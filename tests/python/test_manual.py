"""Each Python block of the manual runs on its own, and prints what its page says that it does."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\nIt prints:\n\n```text\n(.*?)^```)?", re.M | re.S)
BLOCKS = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(BLOCK.findall(page.read_text()), 1)
}


def test_no_block_is_missed():
    assert len(BLOCKS) == sum(page.read_text().count("```py") for page in PAGES) > 0


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(name, tmp_path, monkeypatch, capsys):
    code, shown = BLOCKS[name]
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(code)
    runpy.run_path("model.py", run_name="__main__")
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("..."))
    printed = capsys.readouterr().out
    assert re.search(pattern, " ".join(printed.split())), printed
