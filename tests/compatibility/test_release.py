"""The files of earlier releases still open, and the command still has their flags and JSON fields.

The stored files are those releases' own output: 0.1's here, and 0.2's in release_0_2/. With a
release's build, `REFOLD_BIN=ITS_FOLDER python3 test_release.py FOLDER` wrote each command.json.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
BIN = Path(os.environ.get("REFOLD_BIN", HERE.parents[1] / "build/release/bin"))
COMMANDS = ["analyze", "fold", "inline", "propagate", "diff", "print", "ops"]
RUNS = [
    "analyze program.txt --crosscheck --all --min-nodes 4 --depth 2 --logs=-cache",
    "analyze broken.txt --no-cache --marked-only",
    "fold folded.pt2 -o OUT --format pt2 --html OUT.html --model model --pure mylib.log",
    "inline folded.pt2 --output OUT",
    "propagate broken.txt --repeat 2",
    "diff program.txt folded.pt2",
    "print folded.pt2 --no-locations --stacks",
    "ops",
]
LATER_RUNS = [
    "analyze release_0_2/program.txt --lift-numbers",
    "fold release_0_2/lifted.pt2 -o OUT.json --lift-numbers",
    "analyze ../../examples/demo.pt2",
]
RELEASES = {HERE: RUNS, HERE / "release_0_2": RUNS + LATER_RUNS}


def refold(line):
    with tempfile.TemporaryDirectory() as folder:
        arguments = [word.replace("OUT", f"{folder}/out") for word in line.split()]
        return subprocess.run(
            [BIN / "refold", *arguments], cwd=HERE, capture_output=True, text=True
        )


def fields(value, path=""):
    """The path and type of each leaf."""
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    is_number = type(value) in (int, float)
    return {f"{path}: {'number' if is_number else type(value).__name__}"}


def surface(runs):
    found = {
        command: set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", refold(f"{command} --help").stdout))
        for command in COMMANDS
    }
    for line in runs:
        done = refold(f"{line} --json")
        found[line] = fields(json.loads(done.stdout)) | {f"exit {done.returncode}"}
    return found


class Release(unittest.TestCase):
    def test_flags_fields_and_exit_codes_remain(self):
        now = surface(RUNS + LATER_RUNS)
        for folder in RELEASES:
            for key, then in json.loads((folder / "command.json").read_text()).items():
                with self.subTest(key, release=folder.name):
                    self.assertEqual(set(then.split(", ")) - now[key], set())

    def test_the_text_form_reads_as_it_was_printed(self):
        for version, name in enumerate(["program.txt", "release_0_2/program.txt"], 1):
            header, _, text = (HERE / name).read_text().partition("\n")
            self.assertEqual(header, f"refold {version}")
            self.assertEqual(refold(f"print {name} --stacks").stdout.partition("\n")[2], text)

    def test_a_folded_archive_keeps_its_calls(self):
        (body,) = json.loads(refold("analyze folded.pt2 --json").stdout)["bodies"]
        self.assertEqual((body["nodes"], body["calls"], body["modules"]), (5, 3, ["0", "1", "2"]))

    def test_an_archive_with_lifted_numbers_keeps_its_calls(self):
        (body,) = json.loads(refold("analyze release_0_2/lifted.pt2 --json").stdout)["bodies"]
        self.assertEqual((body["nodes"], body["calls"], body["modules"]), (6, 3, ["1", "2", "3"]))


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    stored = {key: ", ".join(sorted(found)) for key, found in surface(RELEASES[release]).items()}
    (release / "command.json").write_text(json.dumps(stored, indent=1) + "\n")
