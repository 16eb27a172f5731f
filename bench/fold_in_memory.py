#!/usr/bin/env python3
"""Times `refold.fold` of loaded programs, beside a copy of their graphs by PyTorch."""

import argparse
import copy
import time
from collections.abc import Callable

import torch

import refold


def fastest(work: Callable[..., object], argument: object, repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work(argument)
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="archives from torch.export.save")
    for file in parser.parse_args().files:
        program = torch.export.load(file)
        folding, copying = fastest(refold.fold, program), fastest(copy.deepcopy, program.graph)
        print(
            f"{file}: {folding:.2f} CPU s to fold, {folding / copying:.2f} of a copy of the graph"
        )


if __name__ == "__main__":
    main()
