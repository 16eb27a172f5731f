"""How closely each file's code is watched."""

import enum
import functools
import os
import sys
import sysconfig
from types import CodeType, FrameType

import torch


class Level(enum.IntEnum):
    """As `Watcher::Level`."""

    OURS = 0
    # It keeps no state that decides a result, or only state that has a guard of its own.
    TRUSTED = 1
    # The same, but for its calls of PyTorch's setters.
    SETTERS = 2
    WATCHED = 3


_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep

_TORCH_SETTERS = (
    *("__init__.py", "random.py", "backends/", "nn/attention/__init__.py"),
    *("accelerator/", "cpu/", "cuda/", "mps/", "xpu/"),
)
_TORCH_TRUSTED = (
    *("_", "utils/_", "nn/_", "amp/", "autograd/", "compiler/", "export/", "fx/", "jit/", "onnx/"),
    *("profiler/", "functional.py", "library.py", "overrides.py", "storage.py", "utils/weak.py"),
    *("torch_version.py", "nn/functional.py", "nn/init.py", "nn/parameter.py"),
)
_STANDARD_TRUSTED = (
    *("abc.", "ast.", "dataclasses.", "dis.", "enum.", "importlib", "inspect.", "linecache."),
    *("numbers.", "re/", "re.", "sre_", "tokenize.", "traceback.", "typing.", "warnings."),
    *("_py_warnings.", "annotationlib.", "bdb.", "pdb.", "cmd.", "sysconfig"),
)
# They work out values, for PyTorch or for the model. NumPy's generators and files do not.
_CALCULATORS = ("/sympy/", "/mpmath/", "/numpy/")
_NOT_CALCULATORS = ("/numpy/random/", "/numpy/lib/_npyio", "/numpy/lib/npyio")


def _in_standard_library(file: str) -> str | None:
    if file.startswith("<frozen "):
        return file.removeprefix("<frozen ").removesuffix(">") + "."
    is_installed = "site-packages" in file or "dist-packages" in file
    return file.removeprefix(_STANDARD) if file.startswith(_STANDARD) and not is_installed else None


@functools.lru_cache(maxsize=8192)
def level_of_file(file: str) -> Level:
    if file.startswith(_OURS):
        return Level.OURS
    if file.startswith(_TORCH):
        inside = file.removeprefix(_TORCH)
        if inside.startswith(_TORCH_SETTERS):
            return Level.SETTERS
        return Level.TRUSTED if inside.startswith(_TORCH_TRUSTED) else Level.WATCHED
    if (inside_library := _in_standard_library(file)) is not None:
        return Level.TRUSTED if inside_library.startswith(_STANDARD_TRUSTED) else Level.WATCHED
    calculates = any(it in file for it in _CALCULATORS) and "-packages/" in file
    is_trusted = calculates and not any(it in file for it in _NOT_CALCULATORS)
    return Level.TRUSTED if is_trusted else Level.WATCHED


def level_of_code(code: CodeType) -> Level:
    """A diversion has the file of the function that it stands in."""
    return Level.OURS if code.co_name == "_refold_diversion" else level_of_file(code.co_filename)


def level_of_class(kind: type) -> Level:
    module = sys.modules.get(kind.__module__) if type(kind.__module__) is str else None
    file = vars(module).get("__file__") if module is not None else None
    # The standard library's factories give their own name to the classes that they make.
    is_its_own = module is not None and vars(module).get(kind.__name__) is kind
    return level_of_file(file) if type(file) is str and is_its_own else Level.WATCHED


def standard_module_of(code: CodeType) -> str:
    """Its top-level name, if the code is the standard library's."""
    return (_in_standard_library(code.co_filename) or "").replace("/", ".").partition(".")[0]


@functools.lru_cache(maxsize=8192)
def is_users_file(file: str) -> bool:
    return not file.startswith((_TORCH, _OURS)) and _in_standard_library(file) is None


def users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def line_of(frame: FrameType | None) -> str:
    """The user's innermost line, from `frame` outwards."""
    frame = users_frame(frame)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
