"""Watches the Python of a trace for what a compiled call would not do again.

It is the thread's profile function. When it first sees a function of the user's, it saves what the
function can reach by name, so that a change there can be told and undone.
"""

import builtins
import contextlib
import dis
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from refold._torch import ambient, private
from refold._trace import disguises, stacks
from refold._trace.containers import Containers, is_same, refill
from refold._trace.module_state import Overlay
from refold._trace.patches import MISSING
from refold._trace.tensors import TracedTensor

if TYPE_CHECKING:
    from refold._trace.strict import StrictSession

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_STORES = frozenset(
    dis.opmap[f"{verb}_{place}"] for verb in ("STORE", "DELETE") for place in ("ATTR", "DEREF")
)
_NAMESPACES = (type, types.ModuleType, types.FunctionType)


def _matches_numbers(code: types.CodeType) -> bool:
    """`case int():` goes past `isinstance`."""
    names_one = not {"int", "float", "bool"}.isdisjoint(code.co_names)
    return names_one and dis.opmap["MATCH_CLASS"] in code.co_code[::2]


def _is_installed(code: types.CodeType) -> bool:
    return "site-packages" in code.co_filename or "dist-packages" in code.co_filename


def _stored_names(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The attributes and the variables of closures that it assigns."""
    is_storing = not _STORES.isdisjoint(code.co_code[::2])
    stores = [it for it in dis.get_instructions(code) if it.opcode in _STORES] if is_storing else []
    attributes = {it.argval for it in stores if it.opname.endswith("ATTR")}
    cells = {it.argval for it in stores if it.opname.endswith("DEREF")}
    return attributes, cells.intersection(code.co_freevars)


def _has_only_grown(container: Any, saved: Any) -> bool:
    if isinstance(container, dict):
        return all(container.get(key, MISSING) is value for key, value in saved.items())
    return isinstance(container, set) and container.issuperset(saved)


class PythonWatcher:
    def __init__(self, session: "StrictSession", target: Any) -> None:
        self._session = session
        self.matches_numbers = False
        self.reached = Containers()
        self.reached.remember(target, "the compiled object")
        # A library may fill a table of its own, or a global that was None, on first use.
        self._reached_by_libraries = Containers()
        self._variables: dict[tuple[int, str], tuple[Any, str, Any, bool]] = {}
        self.codes: dict[int, types.CodeType] = {}
        self._made_here: set[int] = set()
        self.new_modules: dict[int, torch.nn.Module] = {}
        self._flags = ambient.kernel_flags()
        self._import: types.FrameType | None = None
        self._during_import, self._cleanup = contextlib.ExitStack(), contextlib.ExitStack()
        refused = {
            torch.autograd.graph.saved_tensors_hooks.__enter__: "a checkpoint or a saving hook",
            torch.autograd.forward_ad.enter_dual_level: "forward-mode gradients",
            private.TorchDispatchMode.__enter__: "a dispatch mode",
            TracedTensor.__repr__: "the text of a tensor, which depends on data",
        }
        disabled = (torch.compiler.disable(_is_installed, deep) for deep in (True, False))
        symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool)
        self._on_call: dict[int, Callable[[types.FrameType], None] | None] = {
            id(private.find_and_load.__code__): self._begin_import,
            id(torch.nn.Module.__init__.__code__): self._note_new_module,
            id(torch.nn.Module.__setstate__.__code__): self._note_new_module,
            **{id(wrapper.__code__): self._refuse_disabled for wrapper in disabled},
            **{id(kind.__repr__.__code__): self._refuse_text for kind in symbolic},
            **{
                id(function.__code__): lambda _, what=what: session.cannot_follow(what)
                for function, what in refused.items()
            },
        }
        switches = (torch.inference_mode.__enter__, torch.inference_mode.__exit__)
        self._inference_switches = {id(function.__code__) for function in switches}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer = sys.getprofile()
        with self._cleanup, self._during_import:
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(outer if callable(outer) else None)

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._import is not None:
            if event == "return" and frame is self._import:
                self._import = None
                self._during_import.close()
        elif event == "call":
            action = self._on_call.get(id(frame.f_code), self._meet)
            if action is not None:
                action(frame)
        elif event == "c_return":
            if "se" in argument.__name__:
                self._after_builtin(argument)
        elif event == "return" and id(frame.f_code) in self._inference_switches:
            scopes = self._session.scopes
            scopes.move_to(scopes.current._replace(grad_enabled=torch.is_grad_enabled()))

    def _begin_import(self, frame: types.FrameType) -> None:
        """What a module computes when it is imported is real, and no part of the graph."""
        self._import = frame
        self._during_import.enter_context(self._session.outside_but_watched())

    def _note_new_module(self, frame: types.FrameType) -> None:
        self.new_modules[id(frame.f_locals["self"])] = frame.f_locals["self"]

    def _refuse_disabled(self, frame: types.FrameType) -> None:
        """PyTorch disables functions of its own too, only to keep Dynamo out of them."""
        function = frame.f_locals["fn"]
        code = getattr(function, "__code__", None)
        is_module = isinstance(getattr(function, "__self__", None), torch.nn.Module)
        if is_module or (code is not None and stacks.is_users(code)):
            self._session.cannot_follow("a function under torch.compiler.disable")

    def _refuse_text(self, frame: types.FrameType) -> None:
        if frame.f_back is not None and stacks.is_users(frame.f_back.f_code):
            self._session.cannot_follow("the text of a number that is not the same in each call")

    def _after_builtin(self, function: Any) -> None:
        """It only notes a failure, so that a context manager gets to undo its change."""
        name, session = function.__name__, self._session
        if type(function.__self__) is torch.Generator and name.endswith(("seed", "set_state")):
            session.note_failure("code that seeds the random generator")
        homes = ("torch", private.set_grad_enabled.__module__)
        is_setter = "set_" in name and function.__module__ in homes
        if is_setter and ambient.kernel_flags() != self._flags:
            session.note_failure(f"a change to PyTorch's global flags by {name}")

    def _meet(self, frame: types.FrameType) -> None:
        code = frame.f_code
        self.codes[id(code)] = code
        is_standard = code.co_filename.startswith(_STANDARD_LIBRARY) and not _is_installed(code)
        if is_standard or not stacks.is_users(code):
            is_forward = code.co_name == "forward"
            self._on_call[id(code)] = self._check_grad_mode if is_forward else None
            return
        self._made_here.update(id(it) for it in code.co_consts if type(it) is types.CodeType)
        attributes, cells = _stored_names(code)
        is_outer = id(code) not in self._made_here
        if is_outer and cells:
            self._session.cannot_follow(f"a change to the variable {min(cells)}")
        has_closure = is_outer and code.co_freevars not in ((), ("__class__",))
        self._on_call[id(code)] = self._reach_closure if has_closure else self._check_grad_mode
        names = frame.f_globals
        for name in code.co_names:
            if name in disguises.BUILTINS and name not in names:
                names[name] = disguises.BUILTINS[name]
                self._cleanup.callback(names.pop, name, None)
            elif name not in disguises.BUILTINS and (name in names or not hasattr(builtins, name)):
                self._save_variable(code, names, name)
        values = {name: names[name] for name in code.co_names if name in names}
        if any(isinstance(value, torch.nn.Module) for value in values.values()):
            # The name may be that of an attribute, and a module from outside costs a restart.
            loads = {it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_GLOBAL"}
            values = {name: value for name, value in values.items() if name in loads}
        self._reach(code, values, attributes)
        if code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            owner = first if isinstance(first, type) else type(first)
            self._save_attributes(code, owner.__mro__, attributes)
            self._refuse_streams(code, ())
            if isinstance(first, torch.nn.Module):
                self._session.require_known(first, type(first).__name__)
        self.matches_numbers |= _matches_numbers(code)
        (self._reach_closure if has_closure else self._check_grad_mode)(frame)

    def _reach_closure(self, frame: types.FrameType) -> None:
        code, variables = frame.f_code, frame.f_locals
        values = {name: variables[name] for name in code.co_freevars if name in variables}
        is_namespace = any(isinstance(it, type | types.ModuleType) for it in values.values())
        self._reach(code, values, _stored_names(code)[0] if is_namespace else set())
        self._check_grad_mode(frame)

    def _reach(self, code: types.CodeType, values: dict[str, Any], stored: set[str]) -> None:
        reached = self._reached_by_libraries if _is_installed(code) else self.reached
        for name, value in values.items():
            reached.remember(value, name)
            if isinstance(value, torch.nn.Module):
                self._session.require_known(value, name)
            elif isinstance(value, _NAMESPACES):
                self._save_attributes(code, [value], stored)
        self._refuse_streams(code, values)

    def _refuse_streams(self, code: types.CodeType, variables: Iterable[str]) -> None:
        streams = self.reached.streams | self._session.state.held.streams
        if streams and (used := streams.intersection((*code.co_names, *variables))):
            self._session.cannot_follow(f"{min(used)}, an iterator or a random generator")

    def _save_attributes(self, code: types.CodeType, owners: Any, stored: set[str]) -> None:
        """Those that `code` assigns or names, of classes and the like, and of those inside."""
        owners = list(owners)
        for owner in owners:
            for name in stored:
                self._save_variable(code, owner, name)
            if not _is_installed(code) and owner not in (sys, torch, torch.nn.Module):
                for name in vars(owner).keys() & (*code.co_names, code.co_name):
                    value = vars(owner)[name]
                    if isinstance(value, type | types.ModuleType):
                        owners += [value] if all(value is not it for it in owners) else []
                    # The methods of the global generators count only when they have drawn.
                    elif not hasattr(value, "__self__"):
                        self.reached.remember(value, name)

    def _save_variable(self, code: types.CodeType, owner: Any, name: str) -> None:
        value = (owner if type(owner) is dict else vars(owner)).get(name, MISSING)
        may_be_set = _is_installed(code) and (value is None or value is MISSING)
        self._variables.setdefault((id(owner), name), (owner, name, value, may_be_set))

    def _check_grad_mode(self, _frame: types.FrameType) -> None:
        """A custom function turns grad mode off around its forward pass, without a call."""
        session = self._session
        if session.trains and session.scopes.current.grad_enabled and not torch.is_grad_enabled():
            session.refuse_custom_function()

    def undo_changes(self) -> list[str]:
        """Puts back what has changed, and returns its names."""
        changed = []
        for owner, name, before, may_be_set in self._variables.values():
            now = (owner if type(owner) is dict else vars(owner)).get(name, MISSING)
            if may_be_set or is_same(now, before) or isinstance(now, Overlay):
                continue
            changed.append(name)
            if type(owner) is dict:
                owner.pop(name) if before is MISSING else owner.update({name: before})
            else:
                delattr(owner, name) if before is MISSING else setattr(owner, name, before)
        by_libraries = self._reached_by_libraries.changed()
        for container, saved, name in [
            *self.reached.changed(),
            *(found for found in by_libraries if not _has_only_grown(*found[:2])),
        ]:
            changed.append(name)
            refill(container, saved)
        return changed
