"""Writes an sdist and a self-contained wheel to dist/. `./dev wheel` runs it in its environment.

The wheel carries the notices of each conda package that the compiler read or the extension loads,
so a new dependency cannot be left out.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PREFIX = Path(sys.prefix)
# The version is that of the sysroot in environment.yml.
PLATFORM = f"manylinux_2_28_{platform.machine()}"
# What the user's system provides.
NOT_CARRIED = re.compile(r"python|sysroot_.*|kernel-headers_.*")


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True, cwd=ROOT)


def run_module(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True, cwd=ROOT, stdout=sys.stderr)


def only(folder: Path, pattern: str) -> Path:
    (found,) = folder.glob(pattern)
    return found


def build(folder: Path, objects: Path, build_type: str) -> None:
    settings = {
        "build-dir": objects,
        "cmake.build-type": build_type,
        "cmake.define.REFOLD_STATIC_RUNTIME": "ON",
        "cmake.define.CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
    }
    options = [f"--config-setting={name}={value}" for name, value in settings.items()]
    run_module("build", "--sdist", "--wheel", "--no-isolation", "--outdir", folder, *options)


def files_used(unpacked: Path, objects: Path) -> set[Path]:
    """The headers and sources that were compiled, and the libraries that auditwheel copied."""
    dependencies = output_of("ninja", "-C", objects, "-t", "deps")
    compiled = {objects / name for name in re.findall(r"^ +(.+)$", dependencies, re.MULTILINE)}
    copied = {
        PREFIX / "lib" / re.sub(r"-[0-9a-f]{8}(?=\.)", "", library.name)
        for library in unpacked.glob("refold.libs/*")
    }
    for library in copied:
        if not library.exists():
            sys.exit(f"{library.name} is not from environment.yml, so its notice is unknown")
    return {path.resolve() for path in compiled | copied}


def packages_with(files: set[Path]) -> Iterator[dict[str, Any]]:
    names = {os.path.relpath(path, PREFIX.resolve()) for path in files}
    for record in sorted(PREFIX.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if not names.isdisjoint(package["files"]) and not NOT_CARRIED.fullmatch(package["name"]):
            yield package


def notices_of(package: dict[str, Any]) -> Path:
    # The compiler's packages install theirs.
    if "GCC-exception" in package["license"]:
        return PREFIX / "share/licenses/libstdc++"
    folder = Path(package["extracted_package_dir"]) / "info/licenses"
    if not folder.is_dir():
        sys.exit(f"there is no {folder}; if the package cache was cleaned, remove {PREFIX}")
    return folder


def add_notices(unpacked: Path, objects: Path) -> None:
    folder = only(unpacked, "*.dist-info") / "licenses/third-party"
    index = ["This wheel holds code of these conda-forge packages. Each has its notice here.", ""]
    for package in packages_with(files_used(unpacked, objects)):
        shutil.copytree(notices_of(package), folder / package["name"])
        index.append(f"{package['name']} {package['version']}: {package['license']}")
    (folder / "README").write_text("\n".join(index) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="do not optimise, and write to build/wheel/quick/dist"
    )
    is_quick = parser.parse_args().quick
    objects = ROOT / "build/wheel" / ("quick" if is_quick else "release")
    dist = (objects if is_quick else ROOT) / "dist"
    with tempfile.TemporaryDirectory() as name:
        built, repaired, unpacked = (Path(name) / it for it in ("built", "repaired", "unpacked"))
        build(built, objects, "None" if is_quick else "Release")
        run_module("auditwheel", "repair", "--plat", PLATFORM, "-w", repaired, only(built, "*.whl"))
        run_module("wheel", "unpack", "--dest", unpacked, only(repaired, "*.whl"))
        add_notices(only(unpacked, "*"), objects)
        dist.mkdir(exist_ok=True)
        for old in dist.glob("refold-*"):
            old.unlink()
        run_module("wheel", "pack", "--dest-dir", dist, only(unpacked, "*"))
        shutil.copy(only(built, "*.tar.gz"), dist)
    print(*sorted(dist.glob("refold-*")), sep="\n")


if __name__ == "__main__":
    main()
