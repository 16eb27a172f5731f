"""Inductor's C++ kernels are built together, and found again."""

import contextlib
import copy
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conftest import observe
from torch import nn
from torch._inductor import config, cpp_builder
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.exc import CppCompileError, InductorError

import refold
from refold._compile import kernel_batch, kernel_library
from refold._torch import moved, private

HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
WITHOUT_PROBES = {"cpp.vec_isa_ok": False, "compile_threads": 1}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        for _ in range(3):
            x = x.sin() * x.cos() + x.tanh()
        return self.linear(x).relu() + x


class Model(nn.Module):
    def __init__(self, layers=3):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.layers = nn.Sequential(*(Layer() for _ in range(layers)))

    def forward(self, x):
        return self.layers(self.first(x).exp()).softmax(-1)


ROUTES = {
    "compile": lambda model, **options: refold.compile(model, fullgraph=True, **options),
    "backend": lambda model, **options: torch.compile(
        model, backend=refold.backend(min_nodes=4, split=True), **options
    ),
}


def check(compile, trains=False, layers=3):
    model, inputs = Model(layers), [torch.randn(4, 8)]
    twin = copy.deepcopy(model)
    got, want = observe(compile(twin), twin, inputs, trains), observe(model, model, inputs, trains)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@contextlib.contextmanager
def watching_builds(before=lambda words: None):
    """The words of each command that builds kernels."""
    commands, run = [], cpp_builder.run_compile_cmd

    def watched(command, cwd):
        if "main.cpp" in command:
            commands.append(command.split())
            before(command.split())
        run(command, cwd)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpp_builder, "run_compile_cmd", watched)
        yield commands


def fail(words):
    raise CppCompileError(words, "the disk is full")


@pytest.fixture
def builds():
    """With only the cache of kernels on."""
    with (
        torch.compiler.config.patch(force_disable_caches=False),
        config.patch(compile_threads=1, fx_graph_cache=False),
        private.autograd_config.patch(enable_autograd_cache=False),
        watching_builds() as commands,
    ):
        yield commands


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    private.pick_vector_isa()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    private.KernelCache.cache.clear()
    return tmp_path


def storing(*values, prefix=HEADER):
    """Loads a module like Inductor's, with a kernel that stores each value."""
    loader, scope = AsyncCompile(), {}
    for value in values:
        source = f'{prefix}extern "C"  void  kernel(float* out) {{ out[0] = {value}; }}\n'
        scope[value] = loader.cpp_pybinding(["float*"], source)
    loader.wait(scope)
    return scope


def stored(scope):
    outputs = [torch.zeros(1) for _ in scope]
    for kernel, output in zip(list(scope.values()), outputs, strict=True):
        kernel(output)
    return [it.item() for it in outputs]


def is_native(kernel):
    return type(kernel) is type(len)


@pytest.mark.parametrize("route", ROUTES)
def test_a_pass_is_one_build(route, builds):
    known = len(PyCodeCache.modules)
    model = ROUTES[route](Model())
    output = model(torch.randn(4, 8))
    forward_modules = len(PyCodeCache.modules) - known
    assert len(builds) == 1 and forward_modules > 1
    output.sum().backward()
    assert len(PyCodeCache.modules) - known == 2 * forward_modules
    assert len(builds) == 1 + (1 if private.lazy_backward_compilers() else forward_modules)
    for module in PyCodeCache.modules[known:]:
        assert all(is_native(it) for name, it in vars(module).items() if name.startswith("cpp_"))
    check(ROUTES[route], trains=True)


def test_the_flags_are_those_of_the_users_options(builds):
    def flags(command):
        return [word for word in command if ".main." not in word]

    options = {"cpp.enable_unsafe_math_opt_flag": True}
    check(lambda model: refold.compile(model, options=options))
    torch.compile(torch.sin, options=options)(torch.ones(3))
    ours, inductors = builds
    assert flags(ours) == flags(inductors) and "-fno-unsafe-math-optimizations" not in ours


def test_other_flags_make_another_kernel(builds):
    value = 1
    with kernel_batch.together():
        plain = storing(value)
        with config.patch({"cpp.enable_unsafe_math_opt_flag": True}):
            unsafe = storing(value)
    assert ["-fno-unsafe-math-optimizations" in it for it in builds] == [True, False]
    with kernel_batch.together():
        assert storing(value)[value] is plain[value] is not unsafe[value]


def test_a_kernel_is_found_in_any_company(builds):
    with kernel_batch.together():
        first, second = storing(1, 2), storing(2, 3)
        assert not builds
    with kernel_batch.together():
        third = storing(3, 4, 1)
    assert (stored(first), stored(second), stored(third)) == ([1, 2], [2, 3], [3, 4, 1])
    assert len(builds) == 2 and third[3] is second[3]


def test_much_source_is_shared_among_the_cores(builds, monkeypatch):
    monkeypatch.setattr(kernel_library, "_CHARACTERS_WORTH_A_CORE", 100)
    with config.patch(compile_threads=2), kernel_batch.together():
        scope = storing(1, 2, 3, 4, 5)
    assert stored(scope) == [1, 2, 3, 4, 5] and len(builds) == 2


def test_a_kernel_with_a_macro_is_built_alone_and_at_once(builds):
    with kernel_batch.together():
        scope = storing("VALUE", prefix=f"{HEADER}#define VALUE 7\n")
        assert is_native(scope["VALUE"]) and len(builds) == 1
    assert stored(scope) == [7]


def test_a_kernel_may_be_called_early_or_after_an_error(builds):
    with contextlib.suppress(KeyError), kernel_batch.together():
        assert stored(storing(1, 2)) == [1, 2]
        late = storing(3)
        raise KeyError
    assert len(builds) == 1
    assert stored(late) == [3] and is_native(late[3])


def test_another_thread_builds_as_ever(builds):
    with kernel_batch.together(), ThreadPoolExecutor(1) as pool:
        ours, theirs = storing(1), pool.submit(storing, 2).result()
        assert is_native(theirs[2]) and not is_native(ours[1])


def test_an_error_shows_the_kernel_that_has_it(builds):
    shown = r"(?s)CppCompileError.*no_such_name"
    with pytest.raises(InductorError, match=shown), kernel_batch.together():
        good, bad = storing(1), storing("no_such_name")
    assert stored(good) == [1]
    with pytest.raises(InductorError, match="no_such_name"):
        stored(bad)


def test_a_failed_build_fails_the_compile_and_is_not_kept(builds):
    with watching_builds(fail), pytest.raises(InductorError, match="the disk is full"):
        check(ROUTES["backend"])
    check(ROUTES["backend"])


def test_a_failed_build_of_the_backward_pass_fails_it_until_it_builds(builds):
    model = Model()
    loss = refold.compile(model)(x := torch.randn(4, 8))[:, 0].sum()
    with watching_builds(fail), pytest.raises(InductorError, match="the disk is full"):
        torch.autograd.grad(loss, model.first.bias, retain_graph=True)
    want = torch.autograd.grad(model(x)[:, 0].sum(), model.first.bias)
    got = torch.autograd.grad(loss, model.first.bias)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["Builder", "FileLock"])
def test_kernels_are_built_alone_if_a_name_has_moved(name, builds, monkeypatch):
    monkeypatch.setattr(moved, "_warned", set())
    monkeypatch.setattr(moved, "missing", moved.missing.__wrapped__)
    monkeypatch.setitem(private.NAMES, name, "torch._C:_gone")
    monkeypatch.delitem(vars(private), name, raising=False)
    with pytest.warns(UserWarning, match="builds each kernel alone"), kernel_batch.together():
        scope = storing(1, 2)
    assert stored(scope) == [1, 2] and len(builds) == 2


def test_builders_of_the_same_kernels_take_turns(builds):
    """Threads meet only in the folder, as processes do."""
    barrier = threading.Barrier(2)

    def build(_):
        with torch.compiler.config.patch(force_disable_caches=False), kernel_batch.together():
            scope = storing(1, 2)
            barrier.wait()
        return stored(scope)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(build, range(2))) == [[1, 2], [1, 2]]
    assert len(builds) == 1


@pytest.mark.parametrize("damage", ["", "0 missing.so", "9 {library}"])
def test_a_damaged_note_is_a_miss(damage, builds, folder):
    with kernel_batch.together():
        storing(1)
    (note,) = folder.rglob("*.refold_kernel")
    note.write_text(damage.format(library=note.read_text().partition(" ")[2]))
    with kernel_batch.together():
        assert stored(storing(1)) == [1]
    assert len(builds) == 2


def process(job, *arguments, rank=0):
    command = [sys.executable, __file__, job.__name__, *map(str, arguments)]
    settings = {"RANK": str(rank), "PYTHONHASHSEED": str(rank)}
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


def die_while_building():
    def die(words):
        Path(words[words.index("-o") + 1]).write_bytes(b"\x7fELF")
        os.kill(os.getpid(), signal.SIGKILL)

    with watching_builds(die), kernel_batch.together():
        storing(1, 2)


def train(layers, artifacts=None):
    private.counters.clear()
    with watching_builds() as commands:
        check(ROUTES["compile"], trains=True, layers=int(layers))
    if artifacts:
        Path(artifacts).write_bytes(torch.compiler.save_cache_artifacts()[0])
    misses = private.counters["inductor"]["fxgraph_cache_miss"]
    misses += private.counters["aot_autograd"]["autograd_cache_miss"]
    return {"builds": len(commands), "lowered": misses}


def train_from(artifacts):
    torch.compiler.load_cache_artifacts(Path(artifacts).read_bytes())
    return train(4)


def test_a_killed_build_leaves_nothing_broken(builds):
    assert process(die_while_building).returncode == -signal.SIGKILL
    with config.patch(WITHOUT_PROBES), kernel_batch.together():
        scope = storing(1, 2)
    assert stored(scope) == [1, 2] and len(builds) == 1


def test_another_depth_rank_and_folder_lower_nothing(folder, monkeypatch):
    artifacts = folder / "artifacts"
    assert min(json.loads(process(train, 3, artifacts).stdout).values()) > 0
    assert json.loads(process(train, 5, rank=1).stdout) == {"builds": 0, "lowered": 0}
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "another"))
    assert json.loads(process(train_from, artifacts).stdout) == {"builds": 1, "lowered": 0}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        others = (nn.Sequential(it, nn.Tanh(), nn.SiLU()) for it in (nn.GELU(), nn.Softmax(-1)))
        self.parts = nn.ModuleList([Layer(), *others, Layer()])

    def forward(self, x):
        for part in self.parts:
            x = part(x.clone() if x.sum() > 0 else x)
        return x


@pytest.mark.filterwarnings("ignore:refold runs")
@pytest.mark.parametrize("trains", [False, True])
def test_children_beneath_an_obstacle_are_built_together(builds, trains):
    model, x = Branching(), torch.randn(4, 8)
    compiled = refold.compile(model)
    with torch.set_grad_enabled(trains):
        outputs = [compiled(x) for _ in range(2)]
    torch.testing.assert_close(outputs, [model(x)] * 2)
    if trains:
        builds.clear()
        outputs[1].square().sum().backward()
    assert len(builds) == 1


if __name__ == "__main__":
    with config.patch(WITHOUT_PROBES):
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
