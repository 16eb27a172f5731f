"""Each folder uses only the folders above it in the design, and only their public headers."""

import ast
import collections
import graphlib
import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAYERS = ["logging", "core", "cache", "graph", "tools", "python"]
# The first folder of a library's headers, and the layers that may use it.
CONFINED = {
    "spdlog": {"logging"},
    "Eigen": {"core"},
    "simdjson.h": {"graph"},
    "zip.h": {"graph"},
    "CLI": {"tools"},
    "torch": set(),
    "ATen": set(),
    "c10": set(),
}
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.MULTILINE)


def violation(file, bracket, header):
    """Why `file`, a path from the root, may not include `header`; None if it may."""
    is_test = file.parts[0] == "tests"
    layer = file.parts[1] if is_test else file.parts[0]
    first, *rest = header.split("/")
    if ".." in header.split("/"):
        return "leaves its folder"
    if first == "refold":
        used = "graph" if rest == ["refold.h"] else rest[0]
        if layer in LAYERS and used not in LAYERS[: LAYERS.index(layer) + 1]:
            return f"{layer}/ may not use {used}/"
        is_public = file.parts[0] == "examples" or file.parts[1] == "include"
        if is_public and (ROOT / used / "internal" / header).exists():
            return "that header is not installed"
    elif file.parts[1] == "include":
        is_standard = bracket == "<" and re.fullmatch(r"[a-z_]+", header)
        if not is_standard and first != "fmt":
            return "a public header may use only refold's public headers, fmt and the standard's"
    elif layer in LAYERS and not is_test and layer not in CONFINED.get(first, LAYERS):
        return f"{layer}/ may not use {first}"
    return None


class Layering(unittest.TestCase):
    def test_the_tree_follows_the_design(self):
        folders = [*LAYERS, "examples", *(f"tests/{layer}" for layer in LAYERS)]
        files = [
            path.relative_to(ROOT)
            for folder in folders
            for path in (ROOT / folder).rglob("*")
            if path.suffix in (".h", ".cpp")
        ]
        self.assertIn(Path("cache/include/refold/cache/fake_mode.h"), files)
        found = [
            f"{file}: {header}: {reason}"
            for file in files
            for bracket, header in INCLUDE.findall((ROOT / file).read_text())
            if (reason := violation(file, bracket, header))
        ]
        self.assertEqual(found, [])

    def test_violations_are_noticed(self):
        for file, bracket, header in [
            ("cache/src/a.cpp", '"', "refold/graph/graph.h"),
            ("cache/src/a.cpp", '"', "refold/refold.h"),
            ("tests/core/a.cpp", '"', "refold/cache/fake_mode.h"),
            ("graph/src/a.cpp", '"', "../../core/src/call.h"),
            ("core/include/refold/core/a.h", "<", "Eigen/Core"),
            ("core/include/refold/core/a.h", '"', "call.h"),
            ("graph/include/refold/graph/a.h", '"', "refold/graph/plan.h"),
            ("core/src/a.cpp", "<", "spdlog/spdlog.h"),
            ("graph/src/a.cpp", "<", "torch/torch.h"),
        ]:
            with self.subTest(file=file, header=header):
                self.assertIsNotNone(violation(Path(file), bracket, header))


PACKAGE = ROOT / "python" / "refold"
STAGES = ["_torch", "_report", "_state", "_trace", "_fx", "_emit", "_compile", "_api"]


def imports_of(path):
    """The package's own modules that it imports when it runs, even within a function."""
    found, nodes = set(), [ast.parse(path.read_text())]
    for node in nodes:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            continue
        nodes += ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                place = PACKAGE.parent / name.replace(".", "/")
                is_module = place.is_dir() or any(place.parent.glob(f"{place.name}.py*"))
                found.add(name if is_module else node.module)
    return {name for name in found if name.partition(".")[0] == "refold"} - {"refold._core"}


class PackageLayering(unittest.TestCase):
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in PACKAGE.rglob("*.py")
    }

    def test_each_module_is_in_a_stage_and_imports_only_those_below(self):
        for name, path in self.modules.items():
            if name in ("refold", "refold.__main__"):
                continue
            with self.subTest(module=name):
                allowed = STAGES[: STAGES.index(name.split(".")[1]) + 1]
                used = {(*other.split("."), "")[1] for other in imports_of(path)}
                self.assertLessEqual(used, set(allowed))

    def test_there_is_no_circle_of_imports(self):
        graph = {name: imports_of(path) for name, path in self.modules.items()}
        self.assertIn("refold._state.walk", graph["refold._state.watch"])
        graphlib.TopologicalSorter(graph).prepare()

    def test_no_two_classes_share_a_name(self):
        texts = [path.read_text() for path in (*self.modules.values(), PACKAGE / "_core.pyi")]
        names = collections.Counter(re.findall(r"^class _?(\w+)", "".join(texts), re.MULTILINE))
        self.assertEqual([name for name, count in names.items() if count > 1], [])
