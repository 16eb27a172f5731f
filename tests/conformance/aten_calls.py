"""A call of one operator on real tensors, and what is seen when it runs."""

import dataclasses
import functools
import os
import struct
from collections.abc import Callable

import torch

DEVICE = torch.empty(0, device=os.environ.get("REFOLD_TEST_DEVICE", "cpu")).device


@functools.cache
def name_of(op):
    return str(op).removesuffix(".default")


@functools.cache
def operator_named(name):
    """The `torch.ops` overload, or None if PyTorch has none."""
    namespace, packet, overload, *_ = *name.split("."), "default"
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)


@functools.cache
def parameters_of(op):
    return op._schema.arguments


def is_marked_written(parameter):
    return parameter.alias_info is not None and parameter.alias_info.is_write


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def tensors_in(value):
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(change, value):
    if isinstance(value, list | tuple):
        return [map_tensors(change, item) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def is_plain(tensor):
    return tensor.layout == torch.strided and not (
        tensor.is_quantized or tensor.is_nested or tensor._is_zerotensor()
    )


def storage_id(tensor):
    return tensor.untyped_storage()._cdata


def copied(arguments):
    """The same layouts, contents and sharing, in new memory and outside autograd."""
    storages = {}

    def copy(tensor):
        if storage_id(tensor) not in storages:
            storages[storage_id(tensor)] = tensor.untyped_storage().clone()
        result = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        result.set_(
            storages[storage_id(tensor)], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        torch._C._set_conj(result, tensor.is_conj())
        torch._C._set_neg(result, tensor.is_neg())
        return result

    return map_tensors(copy, arguments)


def described(value, storages):
    """A value as rule_driver.cpp reads and writes it. Storages are numbered as they are met."""
    match value:
        case torch.Tensor():
            return {
                "dtype": str(value.dtype).removeprefix("torch."),
                "device": str(value.device),
                "sizes": list(value.shape),
                "strides": list(value.stride()),
                "offset": value.storage_offset(),
                "requires_grad": value.requires_grad,
                "conjugate": value.is_conj(),
                "negative": value.is_neg(),
                "storage": storages.setdefault(storage_id(value), len(storages)),
            }
        case list() | tuple():
            return [described(item, storages) for item in value]
        case float():
            return {"float": struct.unpack("Q", struct.pack("d", value))[0]}
        case complex():
            return {"complex": struct.unpack("QQ", struct.pack("dd", value.real, value.imag))}
        case torch.dtype() | torch.device() | torch.layout() | torch.memory_format():
            return {type(value).__name__: str(value).removeprefix("torch.")}
        case torch.Generator():
            return None
    return value


def default_of(parameter):
    """A schema holds the default of an enumeration as its number."""
    enumerations = {
        "MemoryFormat": {0: torch.contiguous_format},
        "ScalarType": {4: torch.int64},
        "Layout": {0: torch.strided},
    }
    for name, members in enumerations.items():
        if name in str(parameter.real_type) and parameter.default_value is not None:
            return members[parameter.default_value]
    return parameter.default_value


@dataclasses.dataclass
class Call:
    op: Callable
    # One for each parameter.
    arguments: list
    grad_enabled: bool = True
    autocast: bool = False

    @classmethod
    def of(cls, op, /, *args, **kwargs):
        rest = parameters_of(op)[len(args) :]
        return cls(
            op, [*args, *(kwargs[p.name] if p.name in kwargs else default_of(p) for p in rest)]
        )

    def named(self):
        return {
            p.name: value for p, value in zip(parameters_of(self.op), self.arguments, strict=True)
        }

    def with_arguments(self, arguments, **settings):
        return dataclasses.replace(self, arguments=arguments, **settings)

    def copy(self):
        return self.with_arguments(copied(self.arguments))

    def run(self):
        pairs = list(zip(parameters_of(self.op), self.arguments, strict=True))
        args = [value for p, value in pairs if not p.kwarg_only]
        kwargs = {p.name: value for p, value in pairs if p.kwarg_only}
        with torch.set_grad_enabled(self.grad_enabled):
            if not self.autocast:
                return self.op(*args, **kwargs)
            with torch.autocast(DEVICE.type, torch.bfloat16):
                return self.op(*args, **kwargs)


@dataclasses.dataclass
class Observation:
    # The call as it was before it ran, for rule_driver.cpp.
    request: dict
    results: list
    # The numbers of the storages whose bytes changed; and of those that autograd saw a change to.
    changed: set
    bumped: set
    draws: bool


def contents(tensor):
    storage = tensor.untyped_storage()
    return (
        torch.empty(0, dtype=torch.uint8, device=tensor.device)
        .set_(storage)
        .cpu()
        .numpy()
        .tobytes()
    )


def version_of(tensor):
    return tensor._version, tensor.requires_grad


def generator_state():
    on_device = [] if DEVICE.type == "cpu" else [torch.get_device_module(DEVICE).get_rng_state()]
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device)]


# What PyTorch raises for arguments that it does not take.
REFUSALS = (RuntimeError, IndexError, TypeError, ValueError, AssertionError)


def request_for(call, storages):
    return {
        "op": name_of(call.op),
        "arguments": described(call.arguments, storages),
        "grad_enabled": call.grad_enabled,
        "autocast": call.autocast,
    }


def observe(call):
    """Runs the call, which may change its tensors. None if PyTorch refuses it."""
    storages = {}
    request = request_for(call, storages)
    tensors = tensors_in(call.arguments)
    before = [(t, storages[storage_id(t)], contents(t), version_of(t)) for t in tensors]
    state = generator_state()
    try:
        returned = call.run()
    except REFUSALS:
        return None
    if not all(map(is_plain, tensors_in(returned))):
        return None
    return Observation(
        request,
        results=described(leaves(returned) if call.op._schema.returns else [], storages),
        changed={number for t, number, old, _ in before if contents(t) != old},
        bumped={number for t, number, _, version in before if version_of(t) != version},
        draws=generator_state() != state,
    )
