"""What the command writes, as PyTorch loads and runs it."""

import enum
import json
import os
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim, export

COMMAND = [os.environ["REFOLD"]] if "REFOLD" in os.environ else [sys.executable, "-m", "refold"]
X = torch.linspace(-1, 1, 4)


class Function(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, *inputs):
        return self.body(*inputs)


def repeated(x, function=torch.sin):
    for _ in range(3):
        x = function(x * 2 + 1) * 0.5 - x
    return x


def run(*arguments):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def calls(program):
    target = torch.ops.higher_order.invoke_subgraph
    return [node for node in program.graph.nodes if node.target is target]


@pytest.fixture
def fold(tmp_path):
    def through_files(program, name="in.pt2", loaded_files=None, **saving):
        torch.export.save(program, tmp_path / name, **saving)
        run("fold", tmp_path / name, "-o", tmp_path / "out.pt2")
        return torch.export.load(tmp_path / "out.pt2", extra_files=loaded_files)

    return through_files


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The members of an archive by their paths from its root, and the model's result."""
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.ReLU()) for _ in range(3))
    )
    path = tmp_path_factory.mktemp("saved") / "model.pt2"
    torch.export.save(export(model, (X,)), path)
    with zipfile.ZipFile(path) as archive:
        return {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}, model(X)


LITTER = b"\0\5\x16\7\xff"
WAYS = {
    "deflated": ("m/", {}, zipfile.ZIP_DEFLATED),
    "bzip2": ("m/", {}, zipfile.ZIP_BZIP2),
    "dot": ("./m/", {"./": b""}),
    "no root": ("", {}),
    "dot and no root": ("./", {}),
    "outer folder": ("outer/mödel/", {"outer/": b"", "outer/notes/models/a.json": b"{}"}),
    "README": ("m/", {"README.md": b"hello", "m/models/README": b"", "m/models/a.json~": b""}),
    "litter": (
        "m/",
        dict.fromkeys(
            ["__MACOSX/m/._archive_format", "m/extra/.DS_Store", "m/models/._model.json"], LITTER
        ),
    ),
    "backslashes": ("m\\", {}),
    "no hidden folder": ("", {}),
    "folder": ("outer/m/", {"README": b"hello"}),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_archive_zipped_again_comes_out_clean(way, saved, tmp_path):
    (members, want), (root, strays, *compression) = saved, WAYS[way]
    contents = strays | {
        root + (name.replace("/", "\\") if way == "backslashes" else name): data
        for name, data in members.items()
        if way != "no hidden folder" or not name.startswith(".")
    }
    source, output = tmp_path / "in", tmp_path / "out.pt2"
    if way == "folder":
        for name, data in contents.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(data)
    else:
        with zipfile.ZipFile(source, "w", *compression) as archive:
            for name, data in contents.items():
                archive.writestr(name, data)
    warnings = run("fold", source, "-o", output).stderr
    assert ("left out" in warnings) == (way in ("outer folder", "README", "folder"))

    folded = torch.export.load(output)
    assert calls(folded) and torch.equal(folded.module()(X), want)
    data = output.read_bytes()
    with zipfile.ZipFile(output) as archive:
        for member in archive.infolist():
            if compression and member.filename.endswith(".json"):
                assert member.compress_type == zipfile.ZIP_DEFLATED
                continue
            lengths = struct.unpack_from("<HH", data, member.header_offset + 26)
            assert (member.header_offset + 30 + sum(lengths)) % 64 == 0
            assert member.compress_type == zipfile.ZIP_STORED


@pytest.mark.parametrize("name", ["models.pt2", "extra.pt2"])
def test_names_of_archives_and_extra_files_mean_nothing(fold, name):
    names = [
        "models/card.json",
        "serialized_exported_program.json",
        "archive_format",
        "._é",
        "a\\b",
    ]
    files, loaded = dict.fromkeys(names, "{}"), {"._é": ""}
    folded = fold(export(Function(repeated), (X,)), name, loaded, extra_files=files)
    assert loaded == files and torch.equal(folded.module()(X), repeated(X))


def test_two_folded_programs_in_one_module(fold):
    functions = (torch.sin, torch.tanh, torch.sin)
    programs = [fold(export(Function(lambda x, f=f: repeated(x, f)), (X,))) for f in functions]
    first, second, third = (calls(program)[0].args[1] for program in programs)
    assert first != second and first == third
    both = Function(lambda x: [part(x) for part in both.parts])
    both.parts = nn.ModuleList(program.module() for program in programs)
    got = export(both, (X,)).run_decompositions().module()(X)
    torch.testing.assert_close(got, [repeated(X, f) for f in functions])


def test_annotations_keep_copies_apart_and_reach_the_calls(fold, tmp_path):
    stages = [0, 0, 1, 1, 2]

    def model(x):
        for stage in stages:
            with torch.fx.traceback.annotate({"stage": stage}):
                x = (x * 2 + 1).sin() * 0.5 - x
        return x

    def stages_of_sines(module):
        for node in module.graph.nodes:
            if node.target is torch.ops.higher_order.invoke_subgraph:
                yield from stages_of_sines(module.get_submodule(node.args[0].target))
            elif node.target is torch.ops.aten.sin.default:
                yield node.meta["custom"]["stage"]

    with torch.fx.traceback.preserve_node_meta():
        folded = fold(export(Function(model), (X,)))
    assert list(stages_of_sines(folded.graph_module)) == stages
    assert [call.meta["custom"]["stage"] for call in calls(folded)] == stages[:4]
    run("inline", tmp_path / "out.pt2", "-o", tmp_path / "flat.txt")
    run("diff", tmp_path / "in.pt2", tmp_path / "flat.txt")


def test_integers_above_int64(fold):
    def model(x, n):
        return repeated(x), torch.full((2,), 2**63 + 5, dtype=torch.uint64), n, -(2**70)

    folded = fold(export(Function(model), (X, 2**64 + 1)))
    _, filled, *numbers = folded.module()(X, 2**64 + 1)
    assert len(calls(folded)) == 3
    assert (filled.tolist(), numbers) == ([2**63 + 5] * 2, [2**64 + 1, -(2**70)])


def test_all_besides_the_graph_is_kept(fold, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.offset = Function(repeated), torch.ones(1)
            self.register_buffer("steps", torch.zeros(1))

        def forward(self, x):
            self.steps.add_(1)
            return {"y": self.inner(x) + self.offset + (100 if x.size(0) % 2 == 0 else 0)}

    program = export(
        Model(), (X,), dynamic_shapes=({0: Dim.AUTO},), preserve_module_call_signature=("inner",)
    )
    program.graph_module.meta["custom"] = {"owner": "me"}
    folded = fold(program)
    assert calls(folded) and torch.equal(folded.example_inputs[0][0], X)
    assert torch.equal(folded.module()(torch.ones(6))["y"], Model()(torch.ones(6))["y"])
    with pytest.raises(AssertionError, match="Guard failed"):
        folded.module()(torch.ones(5))

    def without_graph(name):
        with zipfile.ZipFile(tmp_path / name) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        exported = json.loads(members.pop("in/models/model.json"))
        del exported["graph_module"]["graph"]
        return members, exported

    assert without_graph("out.pt2") == without_graph("in.pt2")


class Mode(enum.Enum):
    SINGLE = 1
    DOUBLE = 2


def test_enum_arguments_are_read_and_kept_apart(tmp_path):
    @torch.library.custom_op("test_files::scale", mutates_args=())
    def scale(x: torch.Tensor, mode: Mode) -> torch.Tensor:
        return x * mode.value

    scale.register_fake(lambda x, mode: torch.empty_like(x))

    def model(x):
        for mode in Mode:
            x = scale(x.sin().cos(), mode).tanh().exp()
        return x

    torch.export.save(export(Function(model), (X,)), tmp_path / "in.pt2")
    flags = ["--pure", "test_files.scale", "--min-nodes", 5, "--json"]
    done = run("fold", tmp_path / "in.pt2", "-o", tmp_path / "out.pt2", *flags)
    assert json.loads(done.stdout)["bodies"] == [] and "did not save the argument" in done.stderr


def test_a_script_for_release_0_1_still_runs():
    script = Path(__file__).parents[1] / "compatibility/package_user.py"
    subprocess.run([sys.executable, script], check=True)


def test_a_script_for_release_0_2_still_runs():
    script = Path(__file__).parents[1] / "compatibility/package_user_0_2.py"
    subprocess.run([sys.executable, script], check=True)
