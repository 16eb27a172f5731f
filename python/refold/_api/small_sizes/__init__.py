"""Makes an exported program refuse the sizes 0 and 1 where it would be wrong.

Both tracers take a dynamic size for 2 or more, and PyTorch lets smaller ones in. So:

1. Each operator is run on `meta` at the small sizes. Those at which a result has another shape
   than the traced one are refused.
2. Each step that Python worked out from sizes is worked out again. Where one has another answer,
   the model is traced at that size, which is refused unless the two programs compute the same.
"""

from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from refold._api.small_sizes.input_sizes import Case, InputSizes
from refold._api.small_sizes.sameness import compute_the_same
from refold._api.small_sizes.shapes import claims_of_shapes
from refold._torch import private
from refold._trace.size_steps import Claim

# The steps are unknown, and so None, where PyTorch's tracer has made the program.
Traced = tuple[ExportedProgram, list[Claim] | None]
Export = Callable[[tuple[Any, ...], dict[str, Any], Any], Traced]

_MOST_TRACES = 7


def _doubts(sizes: InputSizes, steps: list[Claim] | None, refused: list[Case]) -> list[Case]:
    if steps is None:
        return [frozenset([(symbol, n)]) for symbol, small in sizes.small.items() for n in small]
    return sizes.cases_against(steps, refused)


def _try_again(sizes: InputSizes, case: Case, export: Export) -> list[Case] | None:
    """None if the program differs in this case. Otherwise, the narrower cases still in doubt."""
    if (inputs := sizes.inputs_in(case)) is None:
        return None
    try:
        program, steps = export(*inputs)
        theirs = InputSizes(program, sizes.module)
        if not sizes.implies_guards_of(theirs) or not compute_the_same(sizes, theirs, case):
            return None
    except Exception:
        # The model refuses this size, or nothing can be proved of it.
        return None
    doubts = theirs.cases_against(claims_of_shapes(theirs), [])
    doubts += _doubts(theirs, steps, doubts)
    return [case | sizes.translate(doubt, theirs) for doubt in doubts]


def refuse_where_wrong(traced: Traced, module: Any, export: Export) -> None:
    """Adds guards to the program. `export` traces the module again, for other inputs."""
    program, steps = traced
    sizes = InputSizes(program, module)
    if not sizes.small:
        return
    refused = sizes.cases_against(claims_of_shapes(sizes), [])
    doubts, tried = _doubts(sizes, steps, refused), set[Case]()
    for case in doubts:
        if case in tried or any(other <= case for other in refused):
            continue
        # Empty tensors are too rare to be worth a run of PyTorch's tracer.
        is_traced = len(tried) < _MOST_TRACES and (steps is not None or not sizes.is_empty_in(case))
        if is_traced:
            tried.add(case)
        if is_traced and (narrower := _try_again(sizes, case, export)) is not None:
            doubts += narrower
        else:
            refused.append(case)
    private.add_guards(program, sizes.shape_env, [sizes.guard_against(case) for case in refused])
