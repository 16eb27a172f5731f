"""`export(fold=True)`, `inline` and `decompose`."""

import collections

import pytest
import torch
from torch import nn
from torch.export import Dim
from tracing import Around, Stack, assert_as_eager, calls, export, reloaded, rows

import refold
from refold._fx import copies

ANY_ROWS = ({0: Dim.DYNAMIC},)


def block(m, x):
    with torch.no_grad():
        scale = m.layer.weight.abs().mean()
    y = m.layer(x.to(torch.float32)).view(x.size(0) * 3).softmax(0).view(-1, 3)
    return nn.functional.silu(m.layer(y * scale).add_(m.total)).tanh() + x.cos().exp()


def data_block(m, x):
    kept = m.layer(x)[x[:, 0] > 0]
    return x + kept.sin().cos().sum(0)


def stack(body=block):
    return Stack(lambda: Around(body))


def invocations(program):
    graphs = (module.graph for module in program.graph_module.modules())
    call = torch.ops.higher_order.invoke_subgraph
    return [node for graph in graphs for node in graph.nodes if node.target is call]


def lowered_calls(program):
    nodes = (node for node in program.graph.nodes if node.op == "call_function")
    return collections.Counter(
        (node.target, tuple(node.meta["nn_module_stack"].values()), str(node.meta.get("val")))
        for node in nodes
    )


@pytest.mark.parametrize("shapes", [None, ANY_ROWS], ids=["static", "dynamic"])
def test_a_folded_export_inlines_to_the_flat_one(shapes):
    module, x = stack(), rows()
    flat, folded = (export(module, x, dynamic_shapes=shapes, fold=fold) for fold in (False, True))
    # The input of the first layer needs no gradient, so that layer differs.
    assert len(invocations(folded)) == 3
    for program in (folded, reloaded(folded), refold.fold(flat)):
        inlined = refold.inline(program)
        inlined.validate()
        assert calls(inlined) == calls(flat) and not invocations(inlined) and invocations(program)
        for it in (program, inlined):
            assert_as_eager(it, module, rows(7) if shapes else x)


def test_without_a_record_the_weights_say_which_copy_a_call_is():
    module, x = stack(), rows()
    folded = export(module, x, fold=True)
    for call in invocations(folded):
        del call.meta["custom"][copies.KEY]
    assert calls(refold.inline(folded)) == calls(export(module, x))


def test_each_inlined_copy_has_its_own_sizes_from_data():
    module, x = stack(data_block), rows()
    folded = export(module, x, fold=True)
    inlined = refold.inline(folded)
    symbols = [s for node in inlined.graph.nodes for s in node.meta.get("unbacked_bindings", ())]
    assert invocations(folded) and len(set(symbols)) == 4
    assert_as_eager(reloaded(inlined), module, x)


def test_inline_takes_a_graph_module():
    module, x = stack(), rows()
    flat = refold.inline(export(module, x, fold=True).module())
    assert "invoke_subgraph" not in flat.code and torch.equal(flat(x), module(x))


def test_identifiers_follow_from_the_body():
    def identifier(factor):
        module = stack(lambda m, x: (m.layer(x) * factor).sin().cos())
        return invocations(export(module, rows(), fold=True))[0].args[1]

    assert identifier(2) == identifier(2) != identifier(3)


@pytest.mark.parametrize(
    ("fold", "shapes", "table"), [(False, None, None), (True, ANY_ROWS, None), (True, None, {})]
)
def test_decompose_gives_what_run_decompositions_does(monkeypatch, fold, shapes, table):
    module, x = stack(), rows()
    want = export(module, x, dynamic_shapes=shapes).run_decompositions(table)
    lower, lowered = torch.export.ExportedProgram.run_decompositions, []
    monkeypatch.setattr(
        torch.export.ExportedProgram,
        "run_decompositions",
        lambda program, table: lowered.append(program) or lower(program, table),
    )
    got = refold.decompose(export(module, x, dynamic_shapes=shapes, fold=fold), table)
    got.validate()
    assert [len(invocations(program)) for program in lowered] == [3]
    assert lowered_calls(got) == lowered_calls(want)
    assert got.graph_signature.input_specs == want.graph_signature.input_specs
    assert got.range_constraints == want.range_constraints
    assert torch.equal(reloaded(got).module()(x), want.module()(x))


@pytest.mark.parametrize("function", [refold.decompose, refold.inline])
def test_another_kind_of_argument_is_refused(function):
    with pytest.raises(TypeError, match="ExportedProgram"):
        function(nn.ReLU())
