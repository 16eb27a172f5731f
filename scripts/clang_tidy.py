#!/usr/bin/env python3
"""Runs clang-tidy 19 on all C++ of the project, given a build folder that is set up for unity.

Most of clang-tidy's time goes into library headers, so it reads each target as one file.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def sources_of(unit: Path) -> set[Path]:
    if unit.parent.name != "Unity":
        return {unit}
    return {Path(name) for name in re.findall(r'#include "(.+)"', unit.read_text())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="holds compile_commands.json")
    parser.add_argument("only", nargs="?", default="", help="part of a target's name")
    options = parser.parse_args()

    tracked = subprocess.check_output(["git", "ls-files", "*.cpp"], cwd=ROOT, text=True)
    ours = {ROOT / name for name in tracked.splitlines()}
    commands = json.loads((options.build / "compile_commands.json").read_text())
    units = {unit: sources_of(unit) & ours for unit in (Path(c["file"]) for c in commands)}
    unread = sorted(ours.difference(*units.values()))
    chosen = [unit for unit, sources in units.items() if sources and options.only in str(unit)]
    chosen.sort(key=lambda unit: -sum(source.stat().st_size for source in units[unit]))
    folders = "|".join({source.relative_to(ROOT).parts[0] for source in ours})

    def passes(unit: Path) -> bool:
        command = [
            "clang-tidy-19",
            "--quiet",
            f"-p={options.build}",
            f"--config-file={ROOT / '.clang-tidy'}",
            f"--header-filter=^{re.escape(str(ROOT))}/({folders})/",
            "--checks=-bugprone-suspicious-include",  # A unity file includes sources.
            str(unit),
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            print(done.stdout + done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failed = list(pool.map(passes, chosen)).count(False)
    for source in unread:
        print(f"{source.relative_to(ROOT)} is in no target of {options.build}, so it was not read")
    print(f"clang-tidy: {failed} of {len(chosen)} translation units have findings")
    return 1 if failed or unread or not chosen else 0


if __name__ == "__main__":
    sys.exit(main())
