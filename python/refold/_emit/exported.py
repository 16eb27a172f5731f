"""An `ExportedProgram` for a traced program."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs
from torch.export.graph_signature import InputKind

from refold import _core
from refold._emit.graphs import GraphBuilder, Shared
from refold._torch import collector, private
from refold._trace.declarations import Declarations
from refold._trace.fakes import Fakes
from refold._trace.inputs import Input
from refold._trace.run import FromGraph, Trace
from refold._trace.size_steps import Claim, claim_of

_ORDER = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR, InputKind.USER_INPUT)
_ARGUMENTS = {
    private.FakeTensor: specs.TensorArgument,
    torch.SymInt: specs.SymIntArgument,
    torch.SymFloat: specs.SymFloatArgument,
    torch.SymBool: specs.SymBoolArgument,
}


def _argument_spec(value: Any) -> Any:
    if not isinstance(value, fx.Node):
        return specs.ConstantArgument("", value)
    kind = _ARGUMENTS.get(type(value.meta["val"]))
    return kind(value.name) if kind else specs.ConstantArgument(value.name, value.meta["val"])


def _add_guards(fakes: Fakes, declarations: Declarations, store: _core.TraceStore) -> None:
    """PyTorch prints these as the program's guards, so each symbol in them needs a source."""
    known = {name: fakes.symbol(name) for name, s in declarations.symbols.items() if s.source}
    for tie in declarations.ties:
        size = fakes.create_backed(tie.hint, tie.source)
        if tie.root not in known:
            known[tie.root] = (size - tie.addend) // tie.factor
        operands = {"size": size, "root": known[tie.root]}
        fakes.add_guard(f"size == {tie.factor}*root + {tie.addend}", operands.__getitem__)
    for condition, is_runtime_assert, *_ in store.guards():
        if not is_runtime_assert:
            fakes.add_guard(condition, known.__getitem__)


def _ranges(fakes: Fakes, trace: Trace, user_inputs: list[fx.Node]) -> tuple[dict, dict]:
    """The ranges of all symbols and sizes of the inputs, and of the symbols that depend on data."""
    env, declared = fakes.shape_env, trace.declarations.symbols
    of_data = {
        value.node.expr: env.var_to_range[value.node.expr]
        for name, value in fakes.symbols.items()
        if name not in declared and value.node.expr.is_Symbol
    }
    # What a `Dim` promises is kept as it was declared, with its minimum of 0 or 1.
    promised = {
        fakes.symbol(name).node.expr: private.ValueRanges(symbol.promised, private.int_oo)
        for name, symbol in declared.items()
        if symbol.kind == "named" and symbol.source
    }
    lowest = {fakes.symbol(n).node.expr: s.low for n, s in declared.items() if not s.source}
    ranges = dict(of_data)
    for node in user_inputs:
        value = node.meta["val"]
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            if not isinstance(size, torch.SymInt):
                continue
            for expression in (size.node.expr, *size.node.expr.free_symbols):
                known = env.bound_sympy(expression)
                if expression in promised and known.lower <= 2:
                    known = private.ValueRanges(promised[expression].lower, known.upper)
                elif not expression.is_Symbol and len(expression.free_symbols) == 1:
                    # PyTorch's symbols start at 2, and the root of a derived size may be less.
                    least = expression.subs(lowest)
                    known = (
                        private.ValueRanges(min(least, known.lower), known.upper)
                        if least.is_Integer
                        else known
                    )
                ranges[expression] = known
    return ranges, of_data


def _is_kept(added: Input, node: fx.Node) -> bool:
    return added.kind is not InputKind.CONSTANT_TENSOR or bool(node.users)


@collector.paused()
def to_exported_program(
    trace: Trace, program: _core.TracedProgram, module: torch.nn.Module, args: tuple, kwargs: dict
) -> tuple[ExportedProgram, list[Claim]]:
    """`program` is the trace's own, or what folding has made of it.

    The claims are the steps that Python has worked out from sizes.
    """
    store, declarations = program.store, trace.declarations
    fakes = Fakes(store, {name: s.source for name, s in declarations.symbols.items()})
    _add_guards(fakes, declarations, store)
    shared = Shared(program, trace.scopes, fakes)
    builder = GraphBuilder(shared, trace.scopes[0])
    root = shared.graph(program.root)
    by_name = {value.name: value for value in root.inputs}
    placeholders = []
    with fakes.shape_env.suppress_guards():
        for added in sorted(trace.inputs, key=lambda added: _ORDER.index(added.kind)):
            if added.name in by_name:
                node = builder.add_input(by_name[added.name], added.name, is_root=True)
            else:
                node = builder.add_placeholder(added.name, {"val": added.example})
            placeholders.append((added, node))
        builder.add_graph(root)
    computed = iter(builder.argument(root.outputs))
    results = tuple(next(computed) if leaf is FromGraph else leaf for leaf in trace.outputs)
    builder.finish(results)

    input_specs, state, constants = [], dict[Any, Any](), dict[Any, Any]()
    for added, node in placeholders:
        if not _is_kept(added, node):
            builder.graph.erase_node(node)
            continue
        argument = _argument_spec(node)
        input_specs.append(specs.InputSpec(added.kind, argument, added.target, added.is_persistent))
        if added.kind is InputKind.CONSTANT_TENSOR:
            is_parameter = isinstance(added.example, torch.nn.Parameter)
            constants[added.target] = added.example.data if is_parameter else added.example
        elif added.target is not None:
            (constants if added.is_persistent is False else state)[added.target] = added.example
    output_specs = [
        specs.OutputSpec(specs.OutputKind.USER_OUTPUT, _argument_spec(result), None)
        for result in results
    ]
    user_inputs = [node for added, node in placeholders if added.kind is InputKind.USER_INPUT]
    ranges, of_data = _ranges(fakes, trace, user_inputs)
    calls = [ModuleCallEntry(path, None) for path in trace.module_paths]
    names = private.forward_arg_names(module, args, kwargs)
    calls[0].signature = ModuleCallSignature([], [], trace.in_spec, trace.out_spec, names)
    exported = ExportedProgram(
        builder.attributes,
        builder.graph,
        specs.ExportGraphSignature(input_specs, output_specs),
        state,
        ranges,
        calls,
        (args, kwargs),
        constants,
        verifiers=[private.TrainingIRVerifier],
    )
    exported.graph_module.meta["inline_constraints"] = of_data
    return exported, [
        claim_of(step, lambda name: fakes.symbol(name).node.expr) for step in declarations.steps
    ]
