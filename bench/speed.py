#!/usr/bin/env python3
"""Prints the speed table of docs/performance.md, with every ratio from this one run.

Run it with a Python that has PyTorch, on the archives to measure.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from fake_tensor import with_pytorch, with_refold

NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6}


class Timings:
    """The fastest of a few repetitions of each benchmark, since the machine may be shared."""

    def __init__(self, *command: str | Path) -> None:
        flags = [
            "--benchmark_format=json",
            "--benchmark_repetitions=5",
            "--benchmark_min_time=0.03",
            "--benchmark_enable_random_interleaving=true",
        ]
        runs = json.loads(subprocess.check_output([*command, *flags]))["benchmarks"]
        runs = sorted(
            (run for run in runs if run["run_type"] == "iteration"),
            key=lambda run: -run["real_time"],
        )
        self.all_runs = runs
        self.runs: dict[str, Any] = {run["name"].split("/iterations")[0]: run for run in runs}

    def __getitem__(self, name: str) -> float:
        return self.runs[name]["real_time"] * NANOSECONDS[self.runs[name]["time_unit"]]

    def mean(self, prefix: str) -> float:
        return statistics.geometric_mean(
            self[name] for name in self.runs if name.startswith(prefix)
        )


def libtorch_nanoseconds() -> float:
    from torch.utils import cpp_extension

    includes = [f"-isystem{path}" for path in cpp_extension.include_paths()]
    # Conda links to the libraries from here, and their own dependencies lie beside the real files.
    found = (Path(cpp_extension.TORCH_LIB_PATH) / "libtorch_cpu.so").resolve().parent
    libraries = [f"-L{found}", f"-Wl,-rpath,{found}"]
    source = Path(__file__).parent / "libtorch/meta_calls.cc"
    with tempfile.TemporaryDirectory() as folder:
        links = ["-ltorch_cpu", "-lc10", "-Wl,--allow-shlib-undefined"]
        subprocess.run(
            [
                "c++",
                "-std=c++20",
                "-O2",
                *includes,
                source,
                "-o",
                f"{folder}/calls",
                *libraries,
                *links,
            ],
            check=True,
        )
        lines = subprocess.check_output([f"{folder}/calls"], text=True).splitlines()
    return statistics.geometric_mean(float(line.split()[1]) for line in lines)


def process_nanoseconds(*command: str | Path) -> float:
    def once() -> float:
        start = time.perf_counter_ns()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter_ns() - start

    return min(once() for _ in range(15))


def row(work: str, ours: float, peer: str, theirs: float) -> None:
    def shown(nanoseconds: float) -> str:
        return f"{nanoseconds:,.1f} ns" if nanoseconds < 1e4 else f"{nanoseconds / 1e6:,.2f} ms"

    ratio = (
        f"{theirs / ours:,.2f} times faster"
        if theirs > ours
        else f"{ours / theirs:,.2f} times as long"
    )
    print(f"| {work} | {shown(ours)} | {peer} | {shown(theirs)} | {ratio} |", flush=True)


def print_calls(bench: Path, with_libtorch: bool) -> None:
    calls = Timings(bench)
    hit = calls.mean("hit/static/")
    if with_libtorch:
        row("A hit", hit, "libtorch on meta tensors", libtorch_nanoseconds())
    row("A hit", hit, "A robin_map probe", calls["probe"])
    row("A hit", hit, "The uncached rule", calls.mean("uncached/static/"))
    row("A symbolic hit", calls.mean("hit/symbolic/"), "A static hit", hit)
    row(
        "A hit on a body of 5,000 nodes",
        calls["hit/invoke_subgraph/5000"],
        "Of 50",
        calls["hit/invoke_subgraph/50"],
    )
    for sizes in ("static", "symbolic"):
        row(f"A {sizes} guard hit on 8 tensors", calls[f"guard_hit/{sizes}"], "A hit", hit)
    one, threads, processes = (
        min(run[f"{workers}_ns"] for run in calls.all_runs if run["name"].startswith("parallel"))
        for workers in ("one_thread", "two_threads", "two_processes")
    )
    row("A hit, with two threads", threads, "With one", one)
    row("A hit, with two threads", threads, "With two processes", processes)
    for pattern in ("layered", "one_operator", "no_repeats"):
        small, large = (f"fold/{pattern}/{nodes}" for nodes in (100_000, 1_000_000))
        memory = calls.runs[large]["peak_mb"] / calls.runs[small]["peak_mb"]
        row(
            f"Folding 1,000,000 nodes, {pattern} ({memory:.1f} times the memory)",
            calls[large],
            "100,000",
            calls[small],
        )
    print({name: calls.runs["memory"][name] for name in ("bytes_per_shape", "bytes_per_entry")})


def print_archive(programs: Path, archive: Path) -> None:
    name, timings = archive.stem, Timings(programs / "refold_bench", archive)
    theirs, ours = with_pytorch(archive), with_refold(programs / "refold", archive)
    share = ours.hits / (ours.hits + ours.misses + sum(ours.bypasses.values()))
    row(
        f"First pass, {name} ({share:.1%} hits)",
        1e9 * ours.seconds,
        "FakeTensor",
        1e9 * theirs.seconds,
    )
    row(f"Warm pass, {name}", timings[f"{name}/warm_pass"], "No cache", timings[f"{name}/no_cache"])
    row(f"Folding {name}", timings[f"{name}/fold"], "Its first pass", timings[f"{name}/first_pass"])
    row(
        f"refold analyze {name}",
        process_nanoseconds(programs / "refold", "analyze", archive),
        "simdjson",
        timings[f"{name}/simdjson"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", type=Path, nargs="*")
    parser.add_argument("--bin", type=Path, default=Path("build/release/bin"))
    parser.add_argument(
        "--libtorch", action="store_true", help="also build and time libtorch's calls"
    )
    options = parser.parse_args()
    print_calls(options.bin / "refold_bench", options.libtorch)
    for archive in options.archives:
        print_archive(options.bin, archive)


if __name__ == "__main__":
    main()
