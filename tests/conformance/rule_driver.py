"""Asks rule_driver.cpp, which is built with the C++ tests."""

import json
import os
import subprocess
from pathlib import Path

BUILT = Path(__file__).parents[2] / "build/release/bin/refold_rule_driver"
PROGRAM = Path(os.environ.get("REFOLD_RULE_DRIVER", BUILT))


def ask(*flags, requests=()):
    assert PROGRAM.exists(), f"there is no {PROGRAM}: run ./dev build, or set REFOLD_RULE_DRIVER"
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    done = subprocess.run(
        [PROGRAM, *flags], input=lines, stdout=subprocess.PIPE, text=True, check=True
    )
    return [json.loads(line) for line in done.stdout.splitlines()]
