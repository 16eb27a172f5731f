"""Runs empty_gpu_cases.py. Its stand-in for a GPU would mislead the other tests of this process."""

import os
import subprocess
import sys
from pathlib import Path


def test_models_on_cuda_tensors_without_data():
    cases = Path(__file__).with_name("empty_gpu_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", cases]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
