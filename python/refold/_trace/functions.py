"""The functions and operators of PyTorch that cannot simply be run and recorded."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from refold._torch import private
from refold._trace import batching, layouts, tensors
from refold._trace.fakes import INT64_MAX
from refold._trace.operators import aten

if TYPE_CHECKING:
    from refold._trace.session import Session

Handler = Callable[[Any, tuple, dict], Any]

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NEED_DATA = (
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__reduce_ex__,
    Tensor.data_ptr,
    Tensor.untyped_storage,
    Tensor.storage,
    Tensor.apply_,
    Tensor.map_,
    Tensor.share_memory_,
)
_TO_NUMBER = (Tensor.__bool__, Tensor.__index__, Tensor.__int__, Tensor.__float__)
_NEED_AUTOGRAD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_CHANGE_THE_OBJECT = (
    tensors.DESCRIPTORS.grad.__set__,
    Tensor.register_hook,
    Tensor.register_post_accumulate_grad_hook,
    Tensor.retain_grad,
)


def _is_number_tensor(item: Any) -> bool:
    return (
        isinstance(item, Tensor)
        and item.dim() == 0
        and not (item.is_floating_point() or item.is_complex() or item.dtype is torch.bool)
    )


def _is_unknown(item: Any) -> bool:
    kind = type(item)
    if kind is slice:
        return _is_unknown(item.start) or _is_unknown(item.stop) or _is_unknown(item.step)
    return issubclass(kind, torch.SymInt) or (
        item is not None and kind is not int and _is_number_tensor(item)
    )


def _index(function: Any, tensor: Tensor, index: Any) -> Any:
    """PyTorch's own indexing would ask for the value of a symbolic index, so export does this."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(map(_is_unknown, items)):
        return function(tensor, index)
    is_basic = [
        item is None or item is ... or type(item) in (int, slice) or _is_unknown(item)
        for item in items
    ]
    if not all(is_basic):
        return function(tensor, index)

    def number(item: Any) -> Any:
        return item.item() if isinstance(item, Tensor) else item

    skipped = tensor.dim() - sum(item is not None and item is not ... for item in items)
    dimension = 0
    for item in items:
        if item is ...:
            dimension += skipped
        elif item is None:
            tensor, dimension = tensor.unsqueeze(dimension), dimension + 1
        elif type(item) is not slice:
            tensor = tensor.select(dimension, number(item))
        else:
            step = 1 if item.step is None else item.step
            if (
                item.start is not None
                or item.stop is not None
                or type(step) is not int
                or step != 1
            ):
                bounds = map(number, (item.start, item.stop, step))
                tensor = aten.slice.Tensor(tensor, dimension, *bounds)
            dimension += 1
    return tensor


def _settle_slice(tensor: Tensor, dim: int = 0, *bounds: Any) -> None:
    """The rule would take a minimum with the size. Export guards on which is less, and so has the
    narrower ranges."""
    size = tensor.size(dim)
    for index in bounds[:2]:
        is_plain = type(index) is int and (type(size) is int or index in (0, INT64_MAX))
        if index is not None and not is_plain:
            guard_or_false(index <= size if guard_or_false(index >= 0) else index >= -size)


def _refuse_tensors_in(session: "Session", lists: Iterable[Any], function: Any) -> None:
    """PyTorch would read their values behind the tracer's back."""
    lists = [it for it in lists if isinstance(it, list | tuple)]
    if lists and any(isinstance(leaf, Tensor) for leaf in private.pytree.tree_leaves(lists)):
        session.cannot_follow(f"a tensor inside the data of {function.__name__}")


def _index_items(index: Any) -> Any:
    """PyTorch takes a short list with a tensor in it for a tuple."""
    is_tuple = isinstance(index, tuple) or (isinstance(index, list) and len(index) < 32)
    return index if is_tuple else (index,)


def _make_tensor(session: "Session", function: Any, args: tuple, kwargs: dict) -> Any:
    """A literal with symbolic sizes in it is built from them, and not from their examples."""
    _refuse_tensors_in(session, (*args, *kwargs.values()), function)
    if function is Tensor.new_tensor:
        like, *data = args
        options = {"dtype": like.dtype, "device": like.device, **kwargs}
    else:
        data, options = list(args), kwargs
    leaves = private.pytree.tree_leaves(data[0]) if len(data) == 1 else ()
    if any(isinstance(leaf, _SYMBOLIC) for leaf in leaves):
        return private.tensor_of_scalars(data[0], **options)
    return function(*args, **kwargs)


def function_handlers(session: "Session") -> dict[Any, Handler]:
    """For `__torch_function__`."""

    def refuse(function: Any, *_call: object) -> None:
        session.cannot_follow(f"a call of {function.__name__}")

    def on_traced_only(function: Any, args: tuple, kwargs: dict) -> Any:
        if not isinstance(args[0], tensors.TracedTensor):
            session.cannot_follow("a change to the autograd state of one of the module's tensors")
        return function(*args, **kwargs)

    def set_requires_grad(function: Any, args: tuple, kwargs: dict) -> Any:
        wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
        return (
            args[0] if args[0].requires_grad == wanted else on_traced_only(function, args, kwargs)
        )

    def set_data(_function: Any, args: tuple, _kwargs: dict) -> None:
        tensor, data = args
        if not isinstance(tensor, tensors.TracedTensor):
            name = session.inputs.name_of(tensor)
            session.refuse_state(name, session.recorder.source(), "is given other data")
        session.cannot_follow("an assignment to a tensor's data")

    def from_data(function: Any, args: tuple, kwargs: dict) -> Any:
        _refuse_tensors_in(session, (*args, *kwargs.values()), function)
        return function(*args, **kwargs)

    def to_number(function: Any, args: tuple, _kwargs: dict) -> Any:
        # Only this shows a class such as `torch.LongTensor` at work on its data.
        if private.excluded_keys().has(private.DispatchKey.Python):
            session.cannot_follow("a tensor inside the data of a new tensor")
        return function(*args)

    def assign(function: Any, args: tuple, _kwargs: dict) -> Any:
        _refuse_tensors_in(session, _index_items(args[1]), function)
        return function(*args)

    def index(function: Any, args: tuple, _kwargs: dict) -> Any:
        _refuse_tensors_in(session, _index_items(args[1]), function)
        # Under vmap, a tensor of rank 0 may be a whole batch of indices.
        leaves = private.pytree.tree_leaves(args[1]) if session.batching.levels else ()
        if not any(id(it) in session.batching.shadows and it.dim() == 0 for it in leaves):
            return _index(function, *args)
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            session.cannot_follow("a batch of indices among slices or numbers")
        return aten.index.Tensor(args[0], leaves)

    def show(function: Any, args: tuple, _kwargs: dict) -> str:
        return tensors.TracedTensor.__repr__(args[0])

    reading = session.constants.reading
    return {
        Tensor.__getitem__: index,
        Tensor.__setitem__: assign,
        tensors.DESCRIPTORS.data.__get__: lambda _, args, kwargs: args[0].detach(),
        tensors.DESCRIPTORS.data.__set__: set_data,
        Tensor.__deepcopy__: lambda _, args, kwargs: args[0].detach().clone(),
        Tensor.tolist: reading(lambda _, args, kwargs: tensors.to_list(args[0])),
        Tensor.__repr__: show,
        Tensor.__format__: show,
        Tensor.requires_grad_: set_requires_grad,
        tensors.DESCRIPTORS.requires_grad.__set__: set_requires_grad,
        **dict.fromkeys(
            (torch.tensor, torch.as_tensor, Tensor.new_tensor), partial(_make_tensor, session)
        ),
        **dict.fromkeys((torch.asarray, Tensor.new), from_data),
        **dict.fromkeys(_TO_NUMBER, to_number),
        **dict.fromkeys((*_NEED_DATA, *_NEED_AUTOGRAD), refuse),
        **dict.fromkeys(_CHANGE_THE_OBJECT, on_traced_only),
        private.set_grad_enabled: session.scopes.set_grad_enabled,
        private.enter_autocast: session.scopes.enter_autocast,
        private.exit_autocast: session.scopes.exit_autocast,
        torch.ops.higher_order.cond: session.control_flow.cond,
        torch.ops.higher_order.while_loop: session.control_flow.while_loop,
        torch.ops.higher_order.invoke_subgraph: session.control_flow.invoke_subgraph,
        **layouts.function_handlers(session),
        **dict.fromkeys(batching.MARKERS, session.batching.on_marker),
    }


def function_handler(session: "Session", handlers: dict[Any, Handler], function: Any) -> Any:
    if function in handlers:
        return handlers[function]
    is_transform = getattr(function, "__module__", "") == private.predispatch.__name__
    if is_transform or isinstance(function, private.HigherOrderOperator):
        kind = (
            "a function transform other than vmap, which calls"
            if is_transform
            else "the higher-order operator"
        )
        return lambda *_: session.cannot_follow(f"{kind} {function.__name__}")
    return None


def operator_handler(session: "Session", op: Any) -> Handler | None:
    """For `__torch_dispatch__`."""
    record = session.recorder.record

    def run_untraced(op: Any, args: tuple, kwargs: dict) -> Any:
        with session.on_real_tensors():
            return op(*args, **kwargs)

    def slice_with_guards(op: Any, args: tuple, kwargs: dict) -> Any:
        _settle_slice(*args)
        return record(op, args, kwargs)

    def is_nonzero(_op: Any, args: tuple, _kwargs: dict) -> Any:
        message = "Boolean value of Tensor with more than one value is ambiguous"
        if args[0].numel() != 1:
            raise RuntimeError(message)
        return bool(record(aten.item.default, (record(aten.ne.Scalar, (args[0], 0), {}),), {}))

    def rms_norm_without_casts(op: Any, args: tuple, kwargs: dict) -> Any:
        """The rule has autocast widen it, which an older PyTorch does not."""
        is_cast = args[0].is_cuda and session.scopes.autocasts_cuda
        return (session.ask_pytorch if is_cast else record)(op, args, kwargs)

    if not isinstance(op, private.OpOverload):
        return None
    if op is aten.lift_fresh.default:
        return session.constants.lift_literal
    if op.namespace == "profiler" or op is private.is_shallow_copyable:
        return run_untraced
    if op is aten.slice.Tensor and session.inputs.declarations.symbols:
        return slice_with_guards
    if op is aten.rms_norm.default and not private.is_autocast_on_cuda(op):
        return rms_norm_without_casts
    if handler := layouts.operator_handler(session, op):
        return handler
    if op is aten.is_nonzero.default:
        return session.constants.reading(is_nonzero)
    if op is aten.item.default or torch.Tag.data_dependent_output in op.tags:
        return session.constants.reading(record)
    names = [parameter.name for parameter in private.schema(op).arguments]
    takes_cudnn = op.namespace == "aten" and names[-1:] in (["cudnn_enable"], ["cudnn_enabled"])
    if takes_cudnn and session.is_export:
        # An export is made with cuDNN off, so that it lowers alike on every machine.
        usual = [parameter.default_value for parameter in private.schema(op).arguments][:-1]
        return lambda op, args, kwargs: record(
            op, (*args[: len(usual)], *usual[len(args) :], False), kwargs
        )
    return None
