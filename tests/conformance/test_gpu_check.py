"""The check for GPUs also runs on a CPU, so that it cannot rot."""

import os
import subprocess
import sys
from pathlib import Path

CHECK = Path(__file__).parents[1] / "gpu/check.py"


def run(*arguments, **environment):
    command = [sys.executable, CHECK, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_is_skipped_without_a_gpu():
    assert run(CUDA_VISIBLE_DEVICES="").startswith("skipped")


def test_it_passes_on_a_cpu():
    printed = run("--device=cpu", "--inner=aot_eager", "--layers=3", "--width=16")
    assert printed.count(": right") > 20 and printed.count("first call") == 3
