"""Compares refold with PyTorch alone on generated programs, and shrinks those that fail.

python tests/conformance/generate.py --target graph functions --seeds 0:100 --hazards views,writes
"""

import argparse
import collections
import faulthandler
import gc
import logging
import os
import sys
import time
import warnings

from hazards import HAZARDS
from programs import draw
from shrinking import shrink
from targets import INNERS, TARGETS, Trial


def reproducer(program, target, inner, verdict, seconds):
    """A smaller program that fails in the same way, and how it fails."""
    verdicts = {program: verdict}

    def still_fails(candidate):
        verdicts[candidate] = Trial(candidate, inner).judge(target)
        return verdicts[candidate].symptom == verdict.symptom

    smallest = shrink(program, still_fails, seconds)
    return f"{smallest}\n\n{verdicts[smallest].detail}"


def _seeds(text):
    start, _, stop = text.partition(":")
    return range(int(start), int(stop or int(start) + 1))


def _kinds(text):
    if unknown := set(text.split(",")) - set(HAZARDS):
        raise argparse.ArgumentTypeError(f"no such hazard: {', '.join(sorted(unknown))}")
    return text.split(",")


def _parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--target", nargs="+", choices=TARGETS, default=TARGETS)
    add("--inner", choices=INNERS, default="aot_eager")
    add("--seeds", type=_seeds, default=range(100), metavar="A:B", help="from A up to B, or just A")
    add("--hazards", type=_kinds, default=(), help=f"some of {','.join(HAZARDS)}")
    add("--seconds", type=float, default=float("inf"), help="start no program after this long")
    add("--shrink-seconds", type=float, default=20, help="for each failure")
    add("--verbose", action="store_true", help="print each verdict, and why a program is skipped")
    return parser.parse_args()


def _cpu_seconds():
    return sum(os.times()[:4])


def main():
    options = _parse_arguments()
    faulthandler.enable()
    gc.set_threshold(50_000)
    warnings.simplefilter("ignore")
    # PyTorch logs at length about the programs that it rejects. Refold's lines are not affected.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch"):
            logging.getLogger(name).setLevel(logging.CRITICAL)

    counts = {target: collections.Counter() for target in options.target}
    failed = {target: [] for target in options.target}
    deadline, done = time.monotonic() + options.seconds, 0
    for seed in options.seeds:
        if time.monotonic() > deadline:
            break
        program = draw(seed, options.hazards)
        trial = Trial(program, options.inner)
        for target in options.target:
            start = _cpu_seconds()
            verdict = trial.judge(target)
            seconds = _cpu_seconds() - start
            counts[target].update(
                {verdict.outcome: 1, "folded": int(verdict.is_folded), "cpu": seconds}
            )
            if verdict.outcome == "wrong":
                failed[target].append(seed)
                text = reproducer(program, target, options.inner, verdict, options.shrink_seconds)
                print(f"==== seed {seed} is wrong on {target}: {verdict.symptom}\n{text}\n")
            elif options.verbose:
                print(
                    f"seed {seed}, {target}: {verdict.outcome}, {seconds:.1f} s",
                    verdict.detail[:200],
                )
            sys.stdout.flush()
        done += 1
        # Without this, the collector spends its time walking PyTorch's modules and caches.
        if done in (1, 10):
            gc.collect()
            gc.freeze()

    print(f"seeds {options.seeds.start}:{options.seeds.start + done}, inner {options.inner}")
    for target, count in counts.items():
        print(
            f"{target}: {count['right'] + count['wrong']} run, {count['folded']} folded, "
            f"{count['wrong']} wrong {failed[target]}, {count['skipped']} skipped, "
            f"{count['cpu'] / max(done, 1):.2f} CPU s each"
        )
    return 1 if any(failed.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
