"""Running the built programs in a scratch folder. REFOLD_BIN names the folder that has them."""

import json
import os
import subprocess
import tempfile
import unittest
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("REFOLD_BIN", ROOT / "build/release/bin"))
DEMO = ROOT / "examples/demo.pt2"


def members(archive):
    with zipfile.ZipFile(archive) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


GRAPH = next(name for name in members(DEMO) if name.endswith("models/model.json"))


def demo_program():
    return json.loads(members(DEMO)[GRAPH])


def nodes_of(program):
    return program["graph_module"]["graph"]["nodes"]


class CommandTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def run_program(self, *arguments, code=0, program="refold", limit=None, **environment):
        done = subprocess.run(
            [BIN / program, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            preexec_fn=limit,
        )
        self.assertEqual(done.returncode, code, done.stderr)
        return done

    def answer(self, *arguments, **options):
        return json.loads(self.run_program(*arguments, "--json", **options).stdout)

    def refuses(self, arguments, *parts, **options):
        done = self.run_program(*arguments, code=2, **options)
        self.assertEqual((done.stdout, done.stderr.count("\n")), ("", 1), done.stderr)
        for part in parts:
            self.assertIn(part, done.stderr)

    def write(self, name, contents):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, dict):
            contents = json.dumps(contents)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    def archive(self, name, contents, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(self.folder / name, "w", compression) as made:
            for member, data in contents.items():
                made.writestr(member, data)
        return self.folder / name
