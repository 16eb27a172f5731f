"""Checks the installed package on a GPU, and times it. It needs transformers, and no network.

python tests/gpu/check.py
python tests/gpu/check.py --device cpu --inner aot_eager --layers 3 --width 16
"""

import argparse
import sys
import traceback

import torch
from gpu_jobs import job_checks
from gpu_rules import rule_checks
from gpu_times import print_times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--inner", default="inductor")
    parser.add_argument("--layers", type=int, default=12, help="of the model that is timed")
    parser.add_argument("--width", type=int, default=512, help="of the model that is timed")
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        print("skipped: PyTorch finds no GPU")
        return 0
    device = torch.device(options.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"PyTorch {torch.__version__} on {name}")

    failed = []
    for title, check in (rule_checks(device) | job_checks(device, options.inner)).items():
        torch.compiler.reset()
        try:
            check()
        except Exception:
            failed.append(title)
            traceback.print_exc(limit=-3, file=sys.stdout)
        print(f"{title}: {'FAILED' if title in failed else 'right'}", flush=True)
    print_times(device, options.inner, options.layers, options.width)
    print(f"{len(failed)} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
