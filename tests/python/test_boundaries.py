"""What a compiled function really returns, against what the program promises."""

import contextlib
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from test_gradients import X, filler, gradients, through_backend, through_compile
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.decomposition import select_decomp_table
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import refold

routes = pytest.mark.parametrize("route", [through_backend, through_compile])


def layers(x):
    for _ in range(4):
        x = filler(x).flip(0)
    return x


def strict(compile):
    """A compiler whose code, like Inductor's, relies on the metadata of its examples."""

    def inner(module, examples):
        def function(*operands):
            for given, (dtype, shape, strides) in zip(tensors(operands), promised, strict=True):
                assert (given.dtype, given.shape) == (dtype, shape)
                dimensions = zip(shape, given.stride(), strides, strict=True)
                assert 0 in shape or all(size == 1 or a == b for size, a, b in dimensions)
            return compiled(*operands)

        promised = [(it.dtype, it.shape, it.stride()) for it in tensors(examples)]
        compiled = compile(module, examples)
        return function

    return inner


def tensors(values):
    return [it for it in tree_leaves(values) if torch.is_tensor(it)]


def changing_results(change):
    return strict(lambda module, _: lambda *operands: [change(it) for it in module(*operands)])


@routes
@pytest.mark.parametrize(
    "change", [torch.Tensor.double, lambda it: it.t().contiguous().t()], ids=["dtype", "strides"]
)
def test_what_can_be_mended_is(change, route, caplog):
    run = route(layers, changing_results(change))
    for _ in range(2):
        assert_close(gradients(run, X), gradients(layers, X))
    assert "uncompiled" not in caplog.text


BREACHES = {
    "sizes": (lambda it: it[:1], "has the sizes [1, 4], not [3, 4]"),
    "rank": (torch.Tensor.flatten, "is not a tensor of rank 2"),
    "kind": (torch.Tensor.long, "has the dtype torch.int64, not torch.float32"),
    "gradient": (torch.Tensor.detach, "has lost its gradient"),
}


@routes
@pytest.mark.parametrize("name", BREACHES)
def test_anything_else_leaves_the_function_uncompiled(name, route, caplog):
    change, message = BREACHES[name]
    run = route(layers, changing_results(change))
    for _ in range(2):
        assert_close(gradients(run, X), gradients(layers, X))
    assert f"uncompiled: compiled, its result 0 {message}" in caplog.text


@routes
def test_a_view_that_comes_back_as_a_copy_leaves_the_function_uncompiled(route, caplog):
    x = X.clone()
    route(lambda x: x[1:].t(), changing_results(torch.clone))(x).zero_()
    assert_close(x, torch.cat([X[:1], torch.zeros(2, 4)]))
    assert "is not a view of its operand" in caplog.text


@routes
def test_a_view_with_other_strides_is_not_mended_into_a_copy(route, caplog):
    x = torch.arange(4.0).view(2, 2)
    route(torch.t, changing_results(torch.t))(x)[0].zero_()
    assert_close(x, torch.tensor([[0.0, 1], [0, 3]]))
    assert "is another view of its operand" in caplog.text


@routes
def test_a_function_that_has_written_to_an_operand_is_not_run_again(route):
    x = X.clone()
    with pytest.raises(refold.Error, match=r"has the sizes \[1, 4\], not \[3, 4\]"):
        route(lambda x: x.add_(1).sin(), changing_results(lambda it: it[:1]))(x)
    assert_close(x, X + 1)


@routes
def test_a_result_that_is_its_operand_gets_memory_of_its_own(route):
    run = route(lambda x: x * 1, lambda module, _: lambda x: (x,))
    for _ in range(2):
        run(x := X.clone()).zero_()
        assert_close(x, X)


@pytest.mark.parametrize(
    "route",
    [through_compile, through_backend, lambda model, inner: through_backend(model, inner, False)],
)
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_result_is_not_the_input_that_it_was_written_to(route, overlaps):
    def model(state, patch):
        state.copy_(fresh := torch.slice_scatter(state, patch.sin(), 0, 0, 2))
        return fresh

    states = X.clone(), X.clone()
    for run, state in zip((route(model, "inductor"), model), states, strict=True):
        run(state, state[1:] if overlaps else X[1:]).zero_()
    assert_close(*states)


@routes
@torch.no_grad()
def test_a_decomposition_under_autocast_with_inductor(route):
    def model(theta):
        return layers(F.affine_grid(theta, [1, 1, 4, 4], align_corners=False)).float()

    theta = torch.tensor([[[1.0, 0.2, 0.1], [0.3, 1.0, -0.2]]])
    with torch.autocast("cpu"):
        assert_close(route(model, "inductor")(theta), model(theta), atol=0.1, rtol=0.1)


def operators():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    return {
        f"{it.name}.{it.variant_test_name}".rstrip("."): it
        for it in op_db
        if torch.float32 in it.supported_dtypes("cpu")
    }


# Each has a decomposition that autocast treats otherwise than the operator itself.
QUICK = [
    "addmv",
    "addr",
    "baddbmm",
    "cdist",
    "cumulative_trapezoid",
    "dot",
    "grid_sampler_2d",
    "linalg.vecdot",
    "mv",
    "nn.functional.bilinear",
    "nn.functional.interpolate.bicubic",
    "nn.functional.layer_norm",
    "nn.functional.mse_loss",
    "nn.functional.prelu",
    "prod",
    "trace",
    "trapezoid",
]


def check_last_before_a_boundary(operator, route):
    """Inductor's decompositions run, and no kernels are built. False if no sample could be run."""

    def model(*operands):
        (given, *args), kwargs = tree_unflatten(
            [operands[places[at]] if at in places else it for at, it in enumerate(leaves)], spec
        )
        results = tensors(operator.op(given, *args, **kwargs))
        x = results[0].float()
        for _ in range(3):
            x = filler(x) + results[0]
        return results, x

    torch._dynamo.reset()
    samples = list(itertools.islice(operator.sample_inputs("cpu", torch.float32), 8))
    for sample in sorted(samples, key=lambda it: -sum(t.dim() for t in tensors(it.input))):
        leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        places = {
            at: k for k, at in enumerate(i for i, it in enumerate(leaves) if torch.is_tensor(it))
        }
        with torch.no_grad(), torch.autocast("cpu"), contextlib.suppress(NoSample):
            want = eagerly(model, leaves)
            got = route(model, strict(decomposing))(*[it.clone() for it in tensors(leaves)])
            assert [(it.dtype, it.shape) for it in tensors(got)] == [
                (it.dtype, it.shape) for it in tensors(want)
            ]
            return True
    return False


class NoSample(Exception):
    pass


def eagerly(model, leaves):
    try:
        return model(*[it.clone() for it in tensors(leaves)])
    except Exception as error:
        raise NoSample from error


def decomposing(module, examples):
    return aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        decompositions=select_decomp_table(),
    )(module, examples)


@routes
@pytest.mark.filterwarnings("ignore")
def test_operators_that_decompose_under_autocast_end_a_function(route):
    known = operators()
    assert [name for name in QUICK if not check_last_before_a_boundary(known[name], route)] == []


@routes
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(8))
def test_every_operator_ends_a_function(part, route):
    def plainly(model, inner):
        return torch.compile(model, backend=inner)

    def fault(operator, route):
        try:
            check_last_before_a_boundary(operator, route)
        except Exception as error:
            return repr(error)[:200]
        return ""

    chosen = list(operators().items())[part::8]
    faults = {name: found for name, it in chosen if (found := fault(it, route))}
    # What PyTorch gets wrong in a whole graph is no fault of a boundary's.
    assert {name: it for name, it in faults.items() if not fault(dict(chosen)[name], plainly)} == {}
