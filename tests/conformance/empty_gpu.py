"""A GPU whose tensors have no data, for a process without a real one. It stays for good."""

import contextlib
import copy
import ctypes
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only
from torch.utils.cpp_extension import include_paths, library_paths

from refold._compile import function
from refold._trace import tensors

# Indexing and `to` switch the device, and a build for the CPU has nothing to switch it with.
_GUARD = """
#include <c10/core/impl/FakeGuardImpl.h>
using Guard = c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
extern "C" int current_device() { return Guard::getDeviceIndex(); }
extern "C" void set_device(int index) { Guard::setDeviceIndex(index); }
"""


def _load_guard():
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "guard.so"))
        command = ["c++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", "-o", library, "-lc10"]
        headers = [*include_paths(), Path(torch.__file__).parents[4] / "include"]
        command += [*(f"-I{it}" for it in headers), *(f"-L{it}" for it in library_paths())]
        subprocess.run(command, input=_GUARD, text=True, check=True)
        return ctypes.CDLL(library)


class Empty(torch.Tensor):
    """Unlike a fake tensor, it tells its device without a call that a tracer would see."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, like, device=None):
        return cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype,
            device=device or like.device,
        )  # fmt: skip

    @classmethod
    def __torch_dispatch__(cls, op, _types, args, kwargs=None):
        with fake_mode() as mode:
            return tree_map_only(FakeTensor, cls, op(*as_fakes(args, mode), **(kwargs or {})))

    def __repr__(self):
        return f"Empty({tuple(self.shape)}, {self.dtype}, {self.device})"


def fake_mode():
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


def as_fakes(tree, mode):
    def fake(it):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            data = torch.empty(0, dtype=it.dtype, device="meta")
            data = data.as_strided(it.shape, it.stride(), it.storage_offset())
        return FakeTensor(mode, data, it.device)

    return tree_map_only((Empty, FakeTensor), fake, tree)


def converted(model, convert):
    """A copy of the model, with `convert` of each tensor that its modules hold."""
    tables = [it for m in model.modules() for it in (vars(m), m._parameters, m._buffers)]
    held = [it for table in tables for it in table.values() if isinstance(it, torch.Tensor)]
    return copy.deepcopy(model, {id(it): convert(it) for it in held})


def moved(model, inputs, device="cuda:0"):
    def move(tensor):
        empty = Empty(tensor, device)
        empty._is_param = isinstance(tensor, torch.nn.Parameter)
        return empty

    return converted(model, move), tree_map_only(torch.Tensor, move, inputs)


def _running_on_fakes(lower):
    """What refold has compiled gets fake tensors, which follow views as real ones do."""

    def lowered(*arguments):
        made = lower(*arguments)

        def run(*operands):
            with fake_mode() as mode:
                return made.run(*as_fakes(operands, mode))

        return type(made)(**vars(made) | {"run": run})

    return lowered


@contextlib.contextmanager
def installed():
    """Yields what sets the current device."""
    guard, why_not_plain = _load_guard(), tensors.why_not_plain
    stand_ins = {
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda.is_initialized": lambda: True,
        "torch.cuda.current_device": lambda: guard.current_device(),
        "torch.cuda.is_bf16_supported": lambda *_, **__: True,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "refold._torch.ambient._choose_a_first_attention_kernel": lambda: None,
        # It would work out a literal's contents on the GPU.
        "refold._trace.constants.Constants.after_call": lambda *_: None,
        "refold._trace.tensors.why_not_plain": lambda it: (
            "" if type(it) is Empty else why_not_plain(it)
        ),
        "refold._compile.function.lower": _running_on_fakes(function.lower),
    }
    # A literal is then made on the CPU, and moved by an operator.
    torch._C._set_only_lift_cpu_tensors(True)
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        yield guard.set_device
