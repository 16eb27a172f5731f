"""Each use of a private name of PyTorch, so that a version that moves one says which."""

import re
from pathlib import Path

import pytest
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import refold
from refold._torch import private


@pytest.mark.parametrize("name", private.NAMES)
def test_the_name_exists(name):
    if torch.__version__ < private.NEWER.get(name, "2"):
        pytest.skip(f"new in PyTorch {private.NEWER[name]}")
    assert getattr(private, name) is not None, f"PyTorch has moved {private.NAMES[name]}"


def test_no_other_module_uses_one():
    pattern = re.compile(r"\btorch(\.\w+)*\._(?!_)\w|from torch[\w.]* import _")
    package = Path(refold.__file__).parent
    found = [
        f"{path.relative_to(package)}: {line.strip()}"
        for path in package.rglob("*.py")
        if path.name != "private.py"
        for line in path.read_text().splitlines()
        if pattern.search(re.sub(r"`.*?`|torch\.ops\.[\w.]+", "", line))
    ]
    assert found == []


def test_storages_views_and_schemas():
    base = torch.ones(4)
    assert private.storage_key(base[1:]) == private.storage_key(base)
    assert private.storage_key(torch.ones(4)) != private.storage_key(base)
    assert private.is_view(base[1:]) and not private.is_view(base)
    assert private.schema(torch.ops.aten.neg_.default).arguments[0].alias_info.is_write


def test_what_is_registered_for_an_operator():
    schema = "(Tensor x, int n=2) -> Tensor"
    op = torch.library.custom_op(
        "private::op", lambda x, n=2: x * n, mutates_args=(), schema=schema
    )
    torch.library.define("private::plain", schema)
    assert private.formula_of(torch.ops.private.op) is None
    for name in ("private::op", "private::plain"):
        torch.library.register_autograd(name, min, setup_context=max)
    op.register_autocast("cpu", torch.bfloat16)
    assert private.formula_of(torch.ops.private.op)[1:] == (max, min, {"cpu": torch.bfloat16})
    assert private.formula_of(torch.ops.private.plain)[1:] == (max, min, {})
    assert private.with_defaults(torch.ops.private.op.default, (), {"x": 1}) == ((1, 2), {})


def test_the_passes_of_a_reentrant_checkpoint():
    seen = []

    def function(x):
        seen.append(private.is_in_custom_pass())
        return x.sin()

    x = function(torch.ones((), requires_grad=True))
    torch.utils.checkpoint.checkpoint(function, x, use_reentrant=True).backward()
    assert seen == [False, True, True]


def test_symbols():
    shapes = ShapeEnv()
    symbol = shapes.create_symbol(5, private.LocalSource("rows"))
    size = shapes.create_symintnode(symbol, hint=5)
    assert size == 5
    assert (private.first_expression(size), size.node.expr) == (symbol, 5)
    assert private.function_of([symbol], [(2 * symbol, sympy.Integer(1))])(3) == [(6, 1)]


def test_global_state():
    with torch.autograd.forward_ad.dual_level():
        assert private.dual_level() == 0
    assert private.dual_level() == -1
    with torch.no_grad():
        without_gradients = private.global_state()
    assert private.global_state() == private.global_state() != without_gradients
    assert {"cpp_wrapper", "triton.cudagraphs"} <= set(
        private.config_names(private.inductor_config)
    )


def test_weights_are_marked_for_autograd():
    static = []

    def inner(module, inputs):
        static.append(list(map(private.is_static_input, module.graph.find_nodes(op="placeholder"))))
        compiled = torch._dynamo.lookup_backend("aot_eager")(module, inputs)
        static.append(private.TracingContext.get().fw_metadata.static_input_indices)
        return compiled

    layer = torch.nn.Linear(2, 2)
    torch.compile(lambda x: layer(x), backend=refold.backend(inner, split=True))(torch.ones(2))
    assert static == [[False, True, True], [1, 2]]


def test_module_tables_and_marks():
    norm, x = torch.nn.BatchNorm1d(2), torch.ones(2, 3)
    norm.register_buffer("scratch", x, persistent=False)
    assert list(private.parameters(norm)) == ["weight", "bias"]
    assert private.buffers(norm)["scratch"] is x and private.unsaved_buffers(norm) == {"scratch"}
    assert private.version(x) < private.version(x.add_(1))
    torch._dynamo.maybe_mark_dynamic(x, 0)
    torch._dynamo.mark_dynamic(x, 1)
    assert private.marked_dynamic(x) == ({0}, {1})
    assert all(map(callable, private.vmap_markers()))


def test_a_node_is_inserted_as_fx_would():
    graph = torch.fx.Graph()
    graph.placeholder("x")
    node = torch.fx.Node(graph, private.unique_name(graph, "x"), "placeholder", "y", (), {})
    private.insert_node(graph, node)
    graph.lint()
    assert (node.name, len(graph.nodes), graph.placeholder("x").name) == ("x_1", 2, "x_2")


def test_the_frame_in_compile():
    seen = []

    def backend(module, _):
        seen.append(private.frame_in_compile())
        return module.forward

    def double(x):
        return x * 2

    for size in (2, 3):
        torch.compile(double, backend=backend, dynamic=False)(torch.ones(size))
    code, variables, number, reason = seen[1]
    assert code is double.__code__ and variables["x"].shape == (3,)
    assert (str(number), number.frame_compile_id) == ("0/1", 1)
    assert seen[0][3] is None and "size mismatch" in reason
    assert private.frame_in_compile() is None
