"""Seeded trees of modules with checkpoints, custom gradients and obstacles at each of their levels.

python tests/conformance/module_trees.py FIRST LAST [INNER]
"""

import functools
import random
import sys
import time
import warnings

import torch
from hazard_operators import Reversed, Steep
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import refold

WIDTH = 4
_KEEPING_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)


def _with_hook(_module, call, x):
    result = call(x) * 1.5
    if result.requires_grad:
        result.register_hook(lambda gradient: gradient * 0.5)
    return result


def _counting(module, call, x):
    module.count.add_(1)
    return call(x) + module.count * 0.01


def _over_experts(module, call, x):
    result = x.clone()
    for expert in module.routes.unique().tolist():
        rows = (module.routes == expert).nonzero()[:, 0] % len(x)
        result = result.index_add(0, rows, call(x[rows]) * (expert + 1) * 0.2)
    return result


def _reading_the_clock(module, call, x):
    module.times = time.monotonic()
    return call(x)


_disabled = torch.compiler.disable(lambda x: x.cos())

# Each takes a module, what calls one of its children, and the running value.
CARRIED = {
    "plain": lambda _, call, x: call(x),
    "checkpoint": lambda _, call, x: checkpoint(call, x, use_reentrant=False),
    "reentrant": lambda _, call, x: checkpoint(call, x, use_reentrant=True),
    "selective": lambda _, call, x: checkpoint(
        call, x, use_reentrant=False, context_fn=_KEEPING_PRODUCTS
    ),
    "steep": lambda _, call, x: call(Steep.apply(x)),
    "reversed": lambda _, call, x: Reversed.apply(call(x)),
    "hook": _with_hook,
    "dropout": lambda module, call, x: F.dropout(call(x), module.rate, module.training),
    "no_grad": lambda _, call, x: x + torch.no_grad()(call)(x),
    "counting": _counting,
}
OBSTACLES = {
    "branch": lambda module, call, x: call(x) if module.routes.sum() % 2 else call(x.sin()),
    "dropped": lambda _, call, x: x if torch.rand([]) < 0.3 else call(x),
    "python draw": lambda _, call, x: call(x) * random.choice([0.5, 1.0, 1.5]),
    "disabled": lambda _, call, x: call(_disabled(x)),
    "experts": _over_experts,
    "numpy": lambda module, call, x: call(x) + float(module.routes.numpy().sum()) * 0.1,
    "clock": _reading_the_clock,
}
WAYS = CARRIED | OBSTACLES


class Level(nn.Module):
    """`plan` has a way of calling children, and their number, for this level and those below."""

    def __init__(self, plan, rng):
        super().__init__()
        (way, count), *below = plan
        self.way, self.rate = WAYS[way], rng.choice([0.1, 0.2, 0.3])
        self.gain = nn.Parameter(torch.randn(WIDTH))
        self.count, self.routes = nn.Buffer(torch.zeros(())), nn.Buffer(torch.arange(2))
        self.children_ = nn.ModuleList(
            Level(_now_and_then_another(below, rng), rng) if below else nn.Linear(WIDTH, WIDTH)
            for _ in range(count)
        )

    def forward(self, x):
        for child in self.children_:
            x = (x + self.way(self, child, x * self.gain).tanh() * 0.5).sin()
        return x


def _now_and_then_another(plan, rng):
    (way, count), *below = plan
    return [(rng.choice(list(WAYS)) if rng.random() < 0.1 else way, count), *below]


def draw_plan(seed):
    rng = random.Random(seed)
    ways = [rng.choice(list(OBSTACLES if rng.random() < 0.3 else CARRIED)) for _ in range(3)]
    return list(zip(ways, rng.sample([1, 2, 3], 3), strict=True))


def observe(seed, compile):
    torch.manual_seed(seed)
    random.seed(seed)
    model = Level(draw_plan(seed), random.Random(seed))
    run, seen = compile(model), []
    for step in range(3):
        for level in model.modules():
            if isinstance(level, Level):
                level.routes.random_(3)
        x = torch.randn(5, WIDTH, requires_grad=True)
        with torch.set_grad_enabled(step < 2):
            output = run(x)
        if output.requires_grad:
            output.square().sum().backward()
        counts = [it.clone() for it in model.buffers()]
        seen.append((output, x.grad, [it.grad for it in model.parameters()], counts))
        model.zero_grad()
    return seen


def check(seed, inner="aot_eager"):
    """Whether eager execution runs it. If so, `compile` must give the same."""
    with warnings.catch_warnings(action="ignore"):
        try:
            want = observe(seed, lambda model: model)
        except RuntimeError:
            return False
        torch._dynamo.reset()
        with torch._inductor.config.patch(fallback_random=True):
            got = observe(seed, functools.partial(refold.compile, inner=inner))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    return True


if __name__ == "__main__":
    right, wrong = 0, []
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            right += check(seed, *sys.argv[3:])
        except Exception as error:
            wrong.append(seed)
            print(seed, draw_plan(seed), " ".join(repr(error).split())[:300], flush=True)
    print(f"{right} right, {len(wrong)} wrong {wrong}")
    sys.exit(bool(wrong))
