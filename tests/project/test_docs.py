"""The commands in README.md and docs/ run as shown, and their C++ is text of compiled files.

tests/README.md states the conventions. REFOLD_BIN names the folder of the built programs.
"""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("REFOLD_BIN", ROOT / "build/release/bin"))
PAGES = [*ROOT.glob("*.md"), ROOT / "tests/README.md", *sorted(ROOT.glob("docs/*.md"))]
COMPILED = ["examples", "tests", "bench", *(p.relative_to(ROOT) for p in ROOT.glob("*/include"))]

BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
OURS = re.compile(r"(\w+=\S+ +)*(refold |build/release/bin/(?!refold_bench))")
LINK = re.compile(r"\]\(([^)#:\s]*)(?:#([^)]*))?\)")
PLACEHOLDER = re.compile(r"[ =/][A-Z]+(\.\.\.)?(?![\w=.])")


def blocks(page, *languages):
    return [(kind, text) for kind, text in BLOCK.findall(page.read_text()) if kind in languages]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]


def significant_lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def is_excerpt(shown, whole, gap):
    """Whether the runs of `shown` between lines that are `gap` occur in `whole`, in order."""
    rest = "\n" + "\n".join(significant_lines(whole)) + "\n"
    for run in "".join(f"\n{line}" for line in significant_lines(shown)).split(f"\n{gap}"):
        at = rest.find(run + "\n")
        if at < 0:
            return False
        rest = rest[at + len(run) :]
    return True


def commands(page):
    """Yields each command of ours on the page, with the output that is shown for it."""
    for kind, text in blocks(page, "sh", "console"):
        text = text.replace("\\\n", " ")
        entries = re.split(r"^\$ ", text, flags=re.M)[1:] if kind == "console" else text.split("\n")
        for entry in entries:
            command, _, output = entry.partition("\n")
            command = command.split(" #")[0].strip()
            if OURS.match(command) and not PLACEHOLDER.search(command):
                yield command, output


class Docs(unittest.TestCase):
    def test_commands_run_as_shown(self):
        self.assertTrue([command for page in PAGES for command in commands(page)])
        for page in PAGES:
            with tempfile.TemporaryDirectory() as scratch:
                self.run_page(page, Path(scratch))

    def run_page(self, page, scratch):
        shutil.copytree(ROOT / "examples", scratch / "examples")
        shutil.copy(ROOT / "examples/demo.pt2", scratch / "model.pt2")
        (scratch / "build/release").mkdir(parents=True)
        (scratch / "build/release/bin").symlink_to(BIN)
        environment = {
            **os.environ,
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "HOME": str(scratch),
            "XDG_CACHE_HOME": str(scratch / ".cache"),
        }
        for command, shown in commands(page):
            with self.subTest(page=page.name, command=command):
                done = subprocess.run(
                    ["bash", "-o", "pipefail", "-c", command],
                    cwd=scratch,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
                self.assertIn(done.returncode, (0, 1), done.stdout)
                self.assertTrue(is_excerpt(shown, done.stdout, "..."), done.stdout[:4000])

    def test_cpp_is_compiled_text(self):
        sources = [
            path.read_text()
            for folder in COMPILED
            for path in (ROOT / folder).rglob("*")
            if path.suffix in (".h", ".cpp")
        ]
        for page in PAGES:
            for _, snippet in blocks(page, "cpp"):
                with self.subTest(page=page.name):
                    found = any(is_excerpt(snippet, source, "// ...") for source in sources)
                    self.assertTrue(found, f"no compiled file has these lines:\n{snippet}")

    def test_links_lead_to_files_and_headings(self):
        for page in PAGES:
            for target, heading in LINK.findall(BLOCK.sub("", page.read_text())):
                with self.subTest(page=page.name, target=target):
                    path = page.parent / target if target else page
                    self.assertTrue(path.exists())
                    if heading:
                        self.assertIn(heading, anchors(path))

    def test_an_excerpt_keeps_lines_whole_and_in_order(self):
        whole = "one\n  two\n\nthree\nfour\n"
        self.assertTrue(is_excerpt("two\nthree", whole, "..."))
        self.assertTrue(is_excerpt("one\n...\nfour\n...", whole, "..."))
        self.assertFalse(is_excerpt("one\nthree", whole, "..."))
        self.assertFalse(is_excerpt("four\n...\none", whole, "..."))
        self.assertFalse(is_excerpt("tw", whole, "..."))
