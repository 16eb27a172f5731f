#!/usr/bin/env python3
"""Fails if a hit takes more instructions than its budget. Takes the path of refold_hit_loop."""

import re
import subprocess
import sys

BUDGET = {"static": 285, "symbolic": 285}
CALLS_IN_A_ROUND = 8
ROUNDS = 10_000


def instructions(program: str, sizes: str, rounds: int) -> int:
    valgrind = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null"]
    done = subprocess.run(
        [*valgrind, program, sizes, str(rounds)], capture_output=True, text=True, check=True
    )
    return int(re.findall(r"Collected : (\d+)", done.stderr)[0])


def main() -> int:
    is_over = False
    for sizes, budget in BUDGET.items():
        extra = instructions(sys.argv[1], sizes, 2 * ROUNDS) - instructions(
            sys.argv[1], sizes, ROUNDS
        )
        each = extra / (ROUNDS * CALLS_IN_A_ROUND)
        print(f"a {sizes} hit takes {each:.0f} instructions, of a budget of {budget}")
        is_over |= each > budget
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())
