"""`refold.fold` of a program in memory, beside the same program in a file."""

import io

import models
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import refold

X = torch.linspace(-1, 1, 4)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def blocks(x, middle=torch.sin):
    for _ in range(3):
        x = middle(x * 3 - 1) * 0.25 + x
    return x


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


def nested(x):
    for _ in range(4):
        x = blocks(x.exp().neg()).tanh().abs()
    return x


def in_scopes(x):
    with torch.no_grad():
        x = blocks(x)
    with torch.autocast("cpu"):
        return blocks(x, torch.cos)


@torch.compiler.nested_compile_region
def marked(x):
    return blocks(x)


PROGRAMS = {
    "nested": lambda: export(Applies(nested), (X,)),
    "scopes": lambda: export(Applies(in_scopes), (X,)),
    "marked": lambda: export(Applies(lambda x: marked(marked(x))), (X,), strict=True),
    "loaded": lambda: reloaded(export(*models.llama(3))),
    "decomposed": lambda: export(*models.vit()).run_decompositions(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_finds_what_the_file_does(name, tmp_path):
    program = PROGRAMS[name]()
    torch.export.save(program, tmp_path / "model.pt2")
    in_memory, in_file = refold.analyze(program), refold.analyze(tmp_path / "model.pt2")
    assert in_memory.bodies
    assert [(b.nodes, b.calls) for b in in_memory.bodies] == [
        (b.nodes, b.calls) for b in in_file.bodies
    ]

    folded, inputs = refold.fold(program), program.example_inputs[0]
    folded.validate()
    assert refold.analyze(folded).nodes == in_memory.nodes_left
    with torch.no_grad():
        for variant in (folded, reloaded(folded), folded.run_decompositions()):
            torch.testing.assert_close(variant.module()(*inputs), program.module()(*inputs))


def test_programs_that_were_folded_apart_keep_their_own_bodies():
    class Both(nn.ModuleList):
        def forward(self, x):
            return [part(x) for part in self]

    functions = (torch.sin, torch.erf)
    programs = [export(Applies(lambda x, f=f: blocks(x, f)), (X,)) for f in functions]
    both = export(Both(refold.fold(program).module() for program in programs), (X,))
    torch.testing.assert_close(
        both.run_decompositions().module()(X), [blocks(X, f) for f in functions]
    )
    assert str(refold.fold(programs[0])) == str(refold.fold(programs[0]))


def test_it_keeps_all_that_a_program_carries():
    model = Applies(lambda x: blocks(x) + (1 if x.size(0) % 2 == 0 else 0))
    program = reloaded(export(model, (X,), dynamic_shapes=(({0: Dim.AUTO},),)))
    program.graph_module.meta["owner"] = "a tool"
    folded = refold.fold(program)
    assert vars(folded).keys() == vars(program).keys()
    assert folded.graph_module.meta["owner"] == "a tool"
    assert folded.range_constraints == program.range_constraints
    torch.testing.assert_close(folded.module()(torch.ones(6)), model(torch.ones(6)))
    with pytest.raises(AssertionError, match="Guard failed"):
        folded.module()(torch.ones(5))


@pytest.mark.parametrize("key", ["custom", "a_key_of_some_tool"])
def test_annotations_keep_copies_apart_and_stay(key):
    program = export(Applies(lambda x: blocks(blocks(x))), (X,))
    program.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)[2].meta[key] = {
        "stage": 1
    }
    assert "annotation" in refold.analyze(program).mismatches[0].path
    graphs = [m.graph for m in refold.fold(program).graph_module.modules()]
    noted = [node for graph in graphs for node in graph.nodes if "stage" in node.meta.get(key, ())]
    assert [(node.target, node.graph) for node in noted] == [
        (torch.ops.aten.sin.default, graphs[0])
    ]


def test_a_rule_does_not_override_an_example_under_an_autocast_around_the_export():
    def model(x, weight):
        low = x @ weight
        for _ in range(3):
            # Only under autocast is this the very tensor `low`, and the write one to the outside.
            x = x + low.to(torch.bfloat16).add_(1).sin().cos().neg()
        return x

    with torch.autocast("cpu"):
        program = export(Applies(model), (torch.eye(4), torch.eye(4)))
    assert "writes_input" in [refusal.reason for refusal in refold.analyze(program).refusals]


def test_a_view_without_a_rule_shares_the_storage_of_a_result_with_one():
    def model(x):
        base = x.exp()
        for _ in range(3):
            torch.ops.aten.hsplit.int(base, 2)[0].neg_()
            x = (x * 2).sin().cos() + base
        return x

    program = export(Applies(model), (X,))
    torch.testing.assert_close(refold.fold(program).run_decompositions().module()(X), model(X))
    assert "writes_input" in [refusal.reason for refusal in refold.analyze(program).refusals]


def test_no_call_lies_inside_a_forward_mode_derivative():
    model = Applies(lambda x: torch.func.jvp(blocks, (x,), (x * 3,))[1])
    torch.testing.assert_close(refold.fold(export(model, (X,))).module()(X), model(X))


def test_numbers_are_lifted_only_when_asked(tmp_path):
    def model(x):
        for layer in range(5):
            x = (x.sin().cos() / (layer + 1.5)).tanh().neg() + x
        return x

    program = export(Applies(model), (X,))
    torch.export.save(program, tmp_path / "model.pt2")
    for source in (program, tmp_path / "model.pt2"):
        assert [body.nodes for body in refold.analyze(source).bodies] == [5]
        assert [(b.nodes, b.calls) for b in refold.analyze(source, lift_numbers=True).bodies] == [
            (6, 5)
        ]
    folded = refold.fold(program, lift_numbers=True)
    folded.validate()
    assert torch.equal(reloaded(folded).module()(X), model(X))
