"""Every name of PyTorch that refold uses and PyTorch does not promise to keep.

A name in `NAMES` is an attribute of this module, and is looked up when it is first used. The
functions read private attributes of objects, which `_ATTRIBUTES` lists. `moved` checks both tables
before their first use, and tests/python/test_private.py checks what each name does.
"""

import contextlib
import functools
import inspect
import os
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode

from refold._core import TraceError

NAMES = {
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "without_fake_mode": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "is_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map": "torch.utils._pytree:tree_map",
    "invoke_subgraph": "torch._higher_order_ops.invoke_subgraph:invoke_subgraph",
    "effect_of": "torch._higher_order_ops.effects:_get_effect",
    "is_transformed": "torch._C._functorch:is_functorch_wrapped_tensor",
    "untransformed": "torch._C._functorch:get_unwrapped",
    "transform_depth": "torch._C._functorch:get_dynamic_layer_stack_depth",
    "leave_transforms": "torch._C._functorch:pop_dynamic_layer_stack_and_undo_to_depth",
    "outside_transforms": "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "logs": "torch._logging._internal",
    "forward_ad": "torch.autograd:forward_ad",
    "is_forward_grad_enabled": "torch._C:_is_fwd_grad_enabled",
    "set_forward_grad_enabled": "torch._C:_set_fwd_grad_enabled",
    "allows_requires_grad": "torch._C._functorch:get_inplace_requires_grad_allowed",
    "allow_requires_grad": "torch._C._functorch:set_inplace_requires_grad_allowed",
    "hooks_disabled_message": "torch._C._autograd:_saved_tensors_hooks_get_disabled_error_message",
    "disable_hooks": "torch._C._autograd:_saved_tensors_hooks_disable",
    "enable_hooks": "torch._C._autograd:_saved_tensors_hooks_enable",
    "without_hooks": "torch._dynamo.utils:_disable_saved_tensors_hooks_during_tracing",
    "top_hooks": "torch._C._autograd:_top_saved_tensors_default_hooks",
    "autocast_devices": "torch._C:_autocast_supported_devices",
    "attention_kernels": "torch.nn.attention:_cur_sdpa_kernel_backends",
    "choose_attention_kernels": "torch.nn.attention:_sdpa_kernel",
    "attention_order": "torch._C:_get_sdp_priority_order",
    "set_attention_order": "torch._C:_set_sdp_priority_order",
    "choose_attention_kernel": "torch:_fused_sdp_choice",
    "precision_of_float32": "torch._C:_get_fp32_precision_getter",
    "uses_flash_attention": "torch._C:_get_flash_sdp_enabled",
    "uses_efficient_attention": "torch._C:_get_mem_efficient_sdp_enabled",
    "uses_math_attention": "torch._C:_get_math_sdp_enabled",
    "uses_cudnn_attention": "torch._C:_get_cudnn_sdp_enabled",
    "uses_other_attention": "torch._C:_get_overrideable_sdp_enabled",
    "reduces_attention_in_half": "torch._C:_get_math_sdp_allow_fp16_bf16_reduction",
    "reduces_in_float16": "torch._C:_get_cublas_allow_fp16_reduced_precision_reduction",
    "reduces_in_bfloat16": "torch._C:_get_cublas_allow_bf16_reduced_precision_reduction",
    "accumulates_in_float16": "torch._C:_get_cublas_allow_fp16_accumulation",
    "is_deterministic": "torch._C:_get_deterministic_algorithms",
    "only_warns_of_determinism": "torch._C:_get_deterministic_algorithms_warn_only",
    "fills_new_memory": "torch._C:_get_deterministic_fill_uninitialized_memory",
    "uses_cudnn": "torch._C:_get_cudnn_enabled",
    "is_cudnn_deterministic": "torch._C:_get_cudnn_deterministic",
    "benchmarks_cudnn": "torch._C:_get_cudnn_benchmark",
    "uses_onednn": "torch._C:_get_mkldnn_enabled",
    "is_onednn_deterministic": "torch._C:_get_mkldnn_deterministic",
    "is_torch_function_on": "torch._C:_is_torch_function_enabled",
    "is_torch_function_all_off": "torch._C:_is_torch_function_all_disabled",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "set_deterministic": "torch._C:_set_deterministic_algorithms",
    "log_api_usage": "torch._C:_log_api_usage_once",
    "load_decompositions": "torch._functorch.predispatch:lazy_load_decompositions",
    "enter_inference_mode": "torch.autograd.grad_mode:_enter_inference_mode",
    "exit_inference_mode": "torch.autograd.grad_mode:_exit_inference_mode",
    "GlobalStateGuard": "torch._C._dynamo.guards:GlobalStateGuard",
    "TracingContext": "torch._guards:TracingContext",
    "CompileContext": "torch._guards:CompileContext",
    "tracing": "torch._guards:tracing",
    "graph_compile": "torch._functorch._aot_autograd.graph_compile",
    "keeping_dispatch_keys": "torch._C:_PreserveDispatchKeyGuard",
    "counters": "torch._dynamo.utils:counters",
    "current_translator": "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "metrics_context": "torch._dynamo.utils:get_metrics_context",
    "LocalSource": "torch._dynamo.source:LocalSource",
    "lookup_backend": "torch._dynamo:lookup_backend",
    "resettable_backends": "torch._dynamo.eval_frame:cached_backends",
    "dynamo_config": "torch._dynamo:config",
    "inductor_config": "torch._inductor.config",
    "autograd_config": "torch._functorch.config",
    "Inductor": "torch:_TorchCompileInductorWrapper",
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
    "SYMPY_FUNCTIONS": "torch.fx.experimental.symbolic_shapes:SYMPY_INTERP",
    "RestartAnalysis": "torch._dynamo.exc:RestartAnalysis",
    "backward_wrappers": "torch._functorch._aot_autograd.runtime_wrappers",
    # For building kernels together.
    "AsyncCompile": "torch._inductor.async_compile:AsyncCompile",
    "compile_threads": "torch._inductor.async_compile:get_compile_threads",
    "kernel_log": "torch._inductor.async_compile:kernel_code_log",
    "KernelCache": "torch._inductor.codecache:CppPythonBindingsCodeCache",
    "code_hash": "torch._inductor.codecache:code_hash",
    "cache_path": "torch._inductor.codecache:get_path",
    "write_atomically": "torch._inductor.codecache:write_atomic",
    "lock_folder": "torch._inductor.codecache:get_lock_dir",
    "LOCK_TIMEOUT": "torch._inductor.codecache:LOCK_TIMEOUT",
    "FileLock": "torch.utils._filelock:FileLock",
    "Builder": "torch._inductor.cpp_builder:CppBuilder",
    "BuildOptions": "torch._inductor.cpp_builder:CppTorchDeviceOptions",
    "pick_vector_isa": "torch._inductor.cpu_vec_isa:pick_vec_isa",
    "InductorError": "torch._inductor.exc:InductorError",
    # For the tracer: tensors.
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "no_torch_function": "torch._C:_disabled_torch_function_impl",
    "no_torch_dispatch": "torch._C:_disabled_torch_dispatch_impl",
    "set_conjugate": "torch._C:_set_conj",
    "set_negative": "torch._C:_set_neg",
    "storage_id": "torch._C:_storage_id",
    "lazy_clone": "torch:_lazy_clone",
    "tensor_of_scalars": "torch._refs:tensor",
    "pytree": "torch.utils._pytree",
    # The dispatcher and its modes.
    "push_dispatch_mode": "torch._C:_push_on_torch_dispatch_stack",
    "pop_dispatch_mode": "torch._C:_pop_torch_dispatch_stack",
    "no_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "ExportFunctionMode": "torch.fx.experimental.proxy_tensor:PreDispatchTorchFunctionMode",
    "included_keys": "torch._C:_dispatch_tls_local_include_set",
    "excluded_keys": "torch._C:_dispatch_tls_local_exclude_set",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "ExcludeKeys": "torch._C:_ExcludeDispatchKeyGuard",
    "ForceKeys": "torch._C:_ForceDispatchKeyGuard",
    "NoAutograd": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "NoAutocast": "torch._C:_DisableAutocast",
    "NoTorchDispatch": "torch._C:_DisableTorchDispatch",
    "NoTorchFunction": "torch._C:DisableTorchFunction",
    "PythonDispatcher": "torch._dispatch.python:enable_python_dispatcher",
    # Scopes and control flow.
    "enter_autocast": "torch.amp.autocast_mode:_enter_autocast",
    "exit_autocast": "torch.amp.autocast_mode:_exit_autocast",
    "any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "predispatch": "torch._functorch.predispatch",
    "is_batched": "torch._C:_functorch.is_batchedtensor",
    "wrap_with_autocast": "torch._higher_order_ops.wrap:wrap_with_autocast",
    "wrap_with_set_grad_enabled": "torch._higher_order_ops.wrap:wrap_with_set_grad_enabled",
    # Fake tensors and symbols.
    "DataDependentOutput": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "DynamicOutputShape": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "UnsupportedOperator": "torch._subclasses.fake_tensor:UnsupportedOperatorException",
    "as_meta_tensors": "torch._subclasses.fake_tensor:in_kernel_invocation_manager",
    "shape_env_of": "torch._export.utils:_get_shape_env_from_gm",
    "tensor_metadata": "torch.fx.passes.shape_prop:_extract_tensor_metadata",
    "constrain_symbol": "torch.fx.experimental.symbolic_shapes:ShapeEnv._constrain_range",
    "AttrSource": "torch._dynamo.source:AttrSource",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "GetItemSource": "torch._dynamo.source:GetItemSource",
    "TensorProperty": "torch._dynamo.source:TensorProperty",
    "TensorPropertySource": "torch._dynamo.source:TensorPropertySource",
    "ShapeGuard": "torch._guards:ShapeGuard",
    "SLoc": "torch._guards:SLoc",
    "int_oo": "torch.utils._sympy.numbers:int_oo",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    # Export.
    "assert_scalar": "torch:ops.aten._assert_scalar.default",
    "assert_metadata": "torch:ops.aten._assert_tensor_metadata.default",
    "is_shallow_copyable": "torch:ops.aten._has_compatible_shallow_copy_type.default",
    "print_guards": "torch.export.exported_program:_convert_guards_to_code",
    "TrainingIRVerifier": "torch._export.verifier:TrainingIRVerifier",
    "forward_arg_names": "torch.export._trace:_get_forward_arg_names",
    "flatten_dynamic_shapes": "torch._export.non_strict_utils:_flatten_dynamic_shapes",
    "check_dynamic_shapes": "torch.export.dynamic_shapes:_check_dynamic_shapes",
    "combine_args": "torch.export.dynamic_shapes:_combine_args",
    "combine_args_in_order": "torch.export.dynamic_shapes:_combine_args_for_tracing",
    "normalize_dynamic_shapes": "torch.export.dynamic_shapes:_normalize_dynamic_shapes",
    "DerivedDim": "torch.export.dynamic_shapes:_DerivedDim",
    "DimHint": "torch.export.dynamic_shapes:_DimHint",
    "IntWrapper": "torch.export.dynamic_shapes:_IntWrapper",
    # For `compile`.
    "TensorGuards": "torch._C._dynamo.guards:TensorGuards",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "is_function_mode_on": "torch._C:_is_torch_function_mode_enabled",
    "is_jit_tracing": "torch._C:_is_tracing",
    "FunctionBase": "torch._C:_FunctionBase",
    "slow_forward": "torch.nn:Module._slow_forward",
    "models_random": "torch._dynamo.variables:RandomVariable.is_supported_random_obj",
    "is_memo": "torch._dynamo.utils:is_lru_cache_wrapped_function",
    "push_function_mode": "torch.overrides:_push_mode",
    "pop_function_mode": "torch.overrides:_pop_mode",
    "current_backward_pass": "torch._C:_current_graph_task_id",
    "running_node": "torch._C:_current_autograd_node",
    "custom_operators": "torch._library.custom_ops:OPDEFS",
    "fill_defaults": "torch._library.utils:fill_defaults",
    "refuse_data_pointer": "torch._C:_set_throw_on_mutable_data_ptr",
    "SelectiveCheckpointMode": "torch.utils.checkpoint:_CachingTorchDispatchMode",
    "tag_checkpoint": "torch._higher_order_ops.wrap:tag_activation_checkpoint",
    "call_module": "torch.nn:Module._wrapped_call_impl",
    "compile_control_flow": "torch._higher_order_ops.utils:_hop_compile_and_call",
    "infer_lazy_parameters": "torch.nn.modules.lazy:LazyModuleMixin._infer_parameters",
    "GenerationTracker": "torch._dynamo.mutation_guard:GenerationTracker",
    "eval_frame": "torch._dynamo.eval_frame",
    "find_and_load": "importlib._bootstrap:_find_and_load",
}

# Names that an older version lacks, each with one that has it. What uses them handles `Missing`.
NEWER = {
    "combine_args_in_order": "2.14",
    "normalize_dynamic_shapes": "2.14",
    "compile_control_flow": "2.13",
}

# These modules take long to import, so their names are checked only for the use that needs them.
_SLOW_MODULES = {
    "export": "torch.export._trace",
    "compile": "torch._functorch._aot_autograd",
    "inductor": "torch._inductor",
}

# Without one of these, Inductor builds each kernel alone. They are checked for the use "kernels".
_FOR_KERNELS = frozenset(
    ("AsyncCompile", "compile_threads", "kernel_log", "KernelCache", "code_hash", "cache_path")
    + ("write_atomically", "lock_folder", "LOCK_TIMEOUT", "FileLock", "Builder", "BuildOptions")
    + ("pick_vector_isa", "InductorError")
)

# For each owner, the attributes that the functions below read. `()` makes an instance.
_ATTRIBUTES = {
    "torch:Tensor": "_backward_hooks _post_accumulate_grad_hooks _base _is_view _version",
    "torch:UntypedStorage": "_cdata",
    "torch:ops.aten.neg.default": "_schema",
    "torch.autograd.forward_ad": "_current_level",
    "torch.export:ExportedProgram": "_graph_module _graph_signature _module_call_graph "
    "_range_constraints _example_inputs _guards_code",
    "torch.fx:Graph()": "_codegen _find_nodes_lookup_table _graph_namespace _insert _len "
    "_tracer_cls",
    "torch.nn:Module()": "_buffers _call_impl _compiled_call_impl _modules "
    "_non_persistent_buffers_set _parameters",
    "torch._dynamo.config": "_config",
    "torch._dynamo.eval_frame": "_stance",
    "torch._dynamo.mutation_guard:GenerationTracker": "generation",
    "torch._functorch.predispatch": "_add_batch_dim _remove_batch_dim _vmap_decrement_nesting "
    "_vmap_increment_nesting",
}


class Missing(TraceError):
    """This version of PyTorch lacks a private name."""


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as cause:
        raise Missing(f"PyTorch {torch.__version__} has no {_dotted(NAMES[name])}") from cause
    return globals()[name]


def _dotted(path: str) -> str:
    return path.replace(":", ".").removesuffix("()")


def first_missing(uses: tuple[str, ...]) -> str:
    skipped = tuple(module for use, module in _SLOW_MODULES.items() if use not in uses)
    for name, path in NAMES.items():
        is_needed = "kernels" in uses if name in _FOR_KERNELS else not path.startswith(skipped)
        try:
            if is_needed and name not in NEWER:
                __getattr__(name)
        except Missing:
            return _dotted(path)
    for path, attributes in _ATTRIBUTES.items():
        try:
            owner = pkgutil.resolve_name(path.removesuffix("()"))
        except (ImportError, AttributeError):
            return _dotted(path)
        owner = owner() if path.endswith("()") else owner
        fields = getattr(owner, "__annotations__", ()) if isinstance(owner, type) else ()
        for attribute in attributes.split():
            if attribute not in fields and not hasattr(owner, attribute):
                return f"{_dotted(path)}.{attribute}"
    return ""


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, while they live."""
    return tensor.untyped_storage()._cdata


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def schema(operator: Any) -> Any:
    return operator._schema


def first_expression(size: Any) -> Any:
    """That of a symbolic scalar as it was made, before any symbol was replaced."""
    return size.node._expr


def is_logged(artifact: str) -> bool:
    """It is asked before the names are checked, since files need none of them."""
    try:
        return __getattr__("logs").log_state.is_artifact_enabled(artifact)
    except (Missing, AttributeError):
        return False


def disk_cache_hits() -> int:
    counters = __getattr__("counters")
    return (
        counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"]
    )


def frame_in_compile() -> tuple[types.CodeType, dict[str, Any], Any, str | None] | None:
    """What Dynamo is compiling: its code, locals and compile id, and the reason of a recompile."""
    codes = __getattr__("TracingContext").get_traced_code()
    number = __getattr__("CompileContext").current_compile_id()
    if not codes or number is None:
        return None
    reason = getattr(__getattr__("metrics_context")(), "_metrics", {}).get("recompile_reason")
    try:
        variables = __getattr__("current_translator")().f_locals
    except AttributeError:
        variables = {}
    return codes[0], variables, number, reason


def dual_level() -> int:
    return torch.autograd.forward_ad._current_level


def mark_static_inputs(module: Any, is_static: list[bool]) -> None:
    """Makes AOTAutograd take these inputs for weights, which cost nothing to save."""
    module.meta["dynamo_compile_id"] = __getattr__("CompileContext").current_compile_id()
    module._param_name_to_source = {}
    for node, static in zip(module.graph.find_nodes(op="placeholder"), is_static, strict=True):
        node._dynamo_source = __getattr__("LocalSource")(node.name, is_input=True)
        node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"} if static else {}


def hook_graphs() -> tuple[Any, Any] | None:
    """The hooks for saved tensors that are in force, if they are graphs. Others run as they are."""
    hooks = __getattr__("top_hooks")(True)
    return hooks if hooks and all(isinstance(it, torch.fx.GraphModule) for it in hooks) else None


def is_in_checkpoint() -> bool:
    """Of the kind that stops its second run at the last tensor that it needs."""
    hooks = __getattr__("top_hooks")(True)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_in_custom_pass() -> bool:
    """In a custom `autograd.Function`'s forward pass or any backward one, as a reentrant
    checkpoint's function is."""
    is_forward = not (_named("is_forward_grad_enabled")() or torch.is_inference_mode_enabled())
    return is_forward or _named("current_backward_pass")() >= 0


class Formula(NamedTuple):
    """What `register_autograd` has been given. `autocasts` has `register_autocast`'s, by device."""

    operator: Any
    setup: Callable[..., Any] | None
    backward: Callable[..., Any]
    autocasts: dict[str, torch.dtype]


def _registration_of(operator: Any) -> Any:
    """Of an operator that is no `custom_op`. Only the closure of a generated class has it."""
    name = f"GeneratedBackwardFor_{operator.namespace}_{operator._opname}_{operator._overloadname}"
    for kind in reversed(torch.autograd.Function.__subclasses__()):
        if kind.__name__ == name:
            cells = inspect.getclosurevars(kind.backward).nonlocals
            cells = inspect.getclosurevars(cells.get("orig_backward", kind.backward)).nonlocals
            return cells["info"] if cells["op"] is operator else None
    return None


def formula_of(function: Any) -> Formula | None:
    if isinstance(function, _named("OpOverloadPacket")) and function.overloads() == ["default"]:
        function = function.default
    if not isinstance(function, _named("OpOverload")) or function.namespace == "aten":
        return None
    own = getattr(_named("custom_operators").get(function.name()), "__dict__", {})
    if own.get("_opoverload") is not function:
        keys = (getattr(_named("DispatchKey"), f"Autocast{it}") for it in ("CPU", "CUDA"))
        has_unknown_casts = any(map(function.has_kernel_for_dispatch_key, keys))
        own = {} if has_unknown_casts else getattr(_registration_of(function), "__dict__", {})
    if own.get("_backward_fn") is None:
        return None
    # Older versions have an attribute for each device.
    dtypes = own.get("_autocast_dtype") or {
        device: own.get(f"_autocast_{device}_dtype") for device in ("cpu", "cuda")
    }
    autocasts = {device: dtype for device, dtype in dtypes.items() if dtype}
    return Formula(function, own["_setup_context_fn"], own["_backward_fn"], autocasts)


def with_defaults(operator: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """All of its arguments. Only those that must be keywords are."""
    names = [it.name for it in operator._schema.arguments]
    args, only = _named("fill_defaults")(operator._schema, args, kwargs)
    return tuple(map(kwargs.get, names, args)), only


@contextlib.contextmanager
def without_function_mode(mode: Any) -> Iterator[None]:
    """The modes that have been entered after it stay."""

    def change_to(modes: list[Any]) -> None:
        for _ in _named("function_modes")():
            _named("pop_function_mode")()
        for it in modes:
            _named("push_function_mode")(it)

    before = _named("function_modes")()
    change_to([it for it in before if it is not mode])
    try:
        yield
    finally:
        now, at = _named("function_modes")(), before.index(mode)
        change_to([*now[:at], mode, *now[at:]])


def attach_hook_graphs(module: Any) -> None:
    """AOTAutograd compiles saved-tensor hooks that are graphs. Its disk cache looks here."""
    if hooks := hook_graphs():
        module.saved_tensors_hooks_pack_0, module.saved_tensors_hooks_unpack_0 = hooks


def is_static_input(node: Any) -> bool:
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def copy_input_source(original: Any, copied: Any) -> None:
    if hasattr(original, "_dynamo_source"):
        copied._dynamo_source = original._dynamo_source


def with_graph(module: Any, graph: Any, children: dict[str, Any]) -> Any:
    """A module like this one, with its weights, and with another graph and other children."""
    kind: Any = type(module)
    made = kind.__new__(kind)
    for key, value in vars(module).items():
        is_table = key in ("_parameters", "_buffers", "meta") or key.endswith("_hooks")
        vars(made)[key] = value.copy() if is_table else value
    type(made).__name__ = type(module).__name__
    made._modules, made._replace_hooks = children, []
    graph._tracer_cls, graph._codegen = module.graph._tracer_cls, module.graph._codegen
    made.graph = graph
    return made


def children(module: Any) -> dict[str, Any]:
    """Unlike `named_children`, with each name of a child that has several."""
    return dict(module._modules)


def replace_parts(program: Any, **parts: Any) -> None:
    """Sets read-only properties of an `ExportedProgram`."""
    for name, part in parts.items():
        getattr(program, f"_{name}")
        setattr(program, f"_{name}", part)


def guards_code(program: Any) -> list[str]:
    """The conditions on its inputs that an `ExportedProgram` checks, as Python."""
    return program._guards_code


def add_guards(program: Any, shape_env: Any, conditions: list[Any]) -> None:
    """They go into the `ShapeEnv` too, from which PyTorch makes those of a lowered program."""
    where = __getattr__("SLoc")("refold", None)
    shape_env.guards += [__getattr__("ShapeGuard")(it, where, False) for it in conditions]
    if conditions:
        program._guards_code = __getattr__("print_guards")(program.graph_module)


def hint_of(shape_env: Any, symbol: Any) -> int | None:
    """Its value in the example, unless it depends on data."""
    hints = getattr(shape_env, "backed_var_to_val", None) or shape_env.var_to_val
    return int(hints[symbol]) if symbol in hints else None


def config_names(config: Any) -> list[str]:
    """All of a configuration module's settings, as `name` or `group.name`."""
    return [
        name for name, entry in config._config.items() if not getattr(entry, "deprecated", False)
    ]


def global_state() -> str:
    """The flags that Dynamo guards on, such as the number of threads and the use of TF32."""
    return __getattr__("GlobalStateGuard")().__getstate__()


def function_of(symbols: list[Any], values: list[tuple[Any, ...]]) -> Any:
    """A function from the symbols' values to `values`, with its expressions worked out."""
    import sympy

    printer, functions = __getattr__("PythonPrinter")(), __getattr__("SYMPY_FUNCTIONS")
    return sympy.lambdify(symbols, values, [functions], printer, docstring_limit=0)


@contextlib.contextmanager
def own_tracing_context(fake_mode: Any) -> Iterator[None]:
    """A compile in it shares no symbols, guards or metadata with the one that Dynamo is making."""
    contexts, counts = __getattr__("TracingContext"), __getattr__("counters")["aot_autograd"]
    outer, compiles = contexts.try_get(), counts["total"]
    try:
        # Graphs share a function, and one of them may want `retain_graph=True` after another has
        # not. A backward pass that reuses its saved tensors would refuse.
        donations: Any = mock.patch.object(
            __getattr__("graph_compile"), "collect_bw_donated_buffer_idxs", lambda *_, **__: []
        )
        # By default, hooks that are graphs pack only what could be donated.
        config, setting = __getattr__("autograd_config"), "saved_tensors_hooks_filtering_mode"
        packed = {setting: "no_static"} if getattr(config, setting) == "donated" else {}
        with __getattr__("tracing")(contexts(fake_mode)), donations, config.patch(packed):
            yield
    finally:
        # If this count moves, DDP's splitter runs the compiled code on fake tensors. It should run
        # the graph instead, whose strides the functions keep.
        if outer is not None and outer.ddp_optimizer_ctx is not None:
            counts["total"] = compiles


def load_library(cache: Any, path: str, key: str) -> Any:
    """The module of a built kernel. `cache` is a `KernelCache`."""
    return cache._load_library(path, key)


def lazy_backward_compilers() -> Any:
    """The class whose objects lower a backward graph on demand. Older versions have none."""
    return getattr(__getattr__("backward_wrappers"), "_AutogradBackwardCompiler", None)


def control_flow_diversion(run: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """A function and its handler, by which `torch.cond` and its kin reach `run`, and not Dynamo.

    `run` takes their wrapper, its arguments and its keywords.
    """
    with contextlib.suppress(Missing):
        return _named("compile_control_flow"), lambda _, *call: run(*call)

    def compile_other(original: Any, model: Any = None, **options: Any) -> Any:
        home = str(getattr(model, "__module__", ""))
        if home.startswith(("torch._higher_order_ops.", "torch.ops.higher_order")):
            return lambda *args, **kwargs: run(model, args, kwargs)
        return original(model, **options)

    return torch.compile, compile_other


def inductor_knows_offsets() -> bool:
    """Whether it lowers `as_strided` rightly for a tensor that has a storage offset."""
    return torch.__version__ >= "2.14"


def is_autocast_on_cuda(operator: Any) -> bool:
    return operator.has_kernel_for_dispatch_key(_named("DispatchKey").AutocastCUDA)


def vmap_markers() -> tuple[Any, ...]:
    """What opens and closes a level, adds and removes a dimension, and loads decompositions."""
    module = __getattr__("predispatch")
    return (
        module._vmap_increment_nesting,
        module._vmap_decrement_nesting,
        module._add_batch_dim,
        module._remove_batch_dim,
        module.lazy_load_decompositions,
    )


def parameters(module: Any) -> dict[str, Any]:
    return module._parameters


def buffers(module: Any) -> dict[str, Any]:
    return module._buffers


def unsaved_buffers(module: Any) -> set[str]:
    return module._non_persistent_buffers_set


def own_call_of(module: Any) -> Any:
    """What runs its hooks and its `forward`. None if its `compile` method has been called."""
    return module._call_impl if module._compiled_call_impl is None else None


def has_hooks(module: Any) -> bool:
    shared = vars(torch.nn.modules.module)
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, name) or shared[f"_global{name}"] for name in tables)


def weights_behind_hooks(module: Any) -> dict[str, Any]:
    """Its own, if a hook runs before its `forward`."""
    own = vars(module)
    return own["_parameters"] if own.get("_forward_pre_hooks") else {}


@functools.cache
def call_with_slow_forward() -> Any:
    """As calling a module, but it reaches `forward` by way of a function that can be diverted."""
    call = torch.nn.Module._call_impl
    names = tuple("_slow_forward" if it == "forward" else it for it in call.__code__.co_names)
    return types.FunctionType(call.__code__.replace(co_names=names), call.__globals__)


@functools.cache
def checkpoint() -> Any:
    """Inside its decorator."""
    return inspect.unwrap(pkgutil.resolve_name("torch.utils.checkpoint:checkpoint"))


def history_getters() -> tuple[Any, ...]:
    tensor: Any = torch.Tensor
    return tensor._version.__get__, tensor._base.__get__


CHECKPOINT_CONTEXTS = "_checkpoint_context_fn"


def bind_defaults(function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple:
    """As `autograd.Function.apply` does for a function with `setup_context`."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args


def stance() -> str:
    """That of `torch.compiler.set_stance`. Where Dynamo is switched off, it is `force_eager`."""
    is_off = os.environ.get("TORCHDYNAMO_DISABLE") == "1" or _named("dynamo_config").disable
    return "force_eager" if is_off else _named("eval_frame")._stance.stance


def begin_step() -> None:
    """Inductor replays a CUDA graph, over the results of the last replay, only in a new step."""
    _named("GenerationTracker").generation += 1


@contextlib.contextmanager
def in_same_step() -> Iterator[None]:
    """Around one call of `torch.compile`'s, which would begin a step."""
    tracker = _named("GenerationTracker")
    step = tracker.generation
    tracker.generation -= 1
    try:
        yield
    finally:
        tracker.generation = max(tracker.generation, step)


def _named(name: str) -> Any:
    return globals().get(name) or __getattr__(name)


def constant_node(value: int | float) -> Any:
    """What a `SymInt` or a `SymFloat` of a plain value holds."""
    number = sympy.Integer(value) if type(value) is int else sympy.Float(value)
    return SymNode(number, None, type(value), value, constant=value)


def hooks_of(tensor: Any) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def has_gradient_hooks(leaf: Any) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def version(tensor: Any) -> int:
    return tensor._version


def marked_dynamic(tensor: Any) -> tuple[set[int], set[int]]:
    """The dimensions that `torch._dynamo.maybe_mark_dynamic` and `mark_dynamic` were given."""
    marks = vars(tensor)
    return marks.get("_dynamo_weak_dynamic_indices", set()), marks.get(
        "_dynamo_dynamic_indices", set()
    )


def insert_node(graph: Any, node: Any) -> None:
    """The end of `Graph.create_node`, whose walk over the arguments is most of its time."""
    graph._graph_namespace.associate_name_with_obj(node.name, node)
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1


def unique_name(graph: Any, wanted: str) -> str:
    return graph._graph_namespace.create_name(wanted, None)


def tables_of(module: Any) -> list[dict[str, Any]]:
    own = vars(module)
    return [own.get(name, {}) for name in ("_parameters", "_buffers", "_modules")]
