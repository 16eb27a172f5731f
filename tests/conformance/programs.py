"""A generated program: a value that is drawn from a seed, and prints as the source of a model."""

import dataclasses
import functools
import linecache
import random
import re
import textwrap

import torch
from hazards import BACKBONE, HAZARDS, OUTER_SCOPES, SEPARATOR, STATE, expand

_IMPORTS = """\
import torch
import torch.nn.functional as F
from hazard_operators import *
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
"""
# What the constructor or `forward` defines first, if the rest names it.
_COMMON_STATE = {
    "tied": "nn.Parameter(torch.randn(4, 4) * 0.4)",
    "storage": "torch.randn(6, 4)",
}
_CARRIED = {"h": "x * 0.5", "v": "x * 0.25"}


@dataclasses.dataclass(frozen=True)
class Scope:
    """A context that is open around the blocks from `start` up to `stop`."""

    context: str
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The inputs of one step: the rows of x and y, and the length of each block's own input."""

    rows: int
    lengths: tuple[int, ...]

    @property
    def is_small(self):
        return min(self.rows, *self.lengths) < 2


@dataclasses.dataclass(frozen=True)
class Program:
    lines: tuple[tuple[str, ...], ...]  # Each line's text in each block; "" where it is absent.
    steps: tuple[Sizes, ...]
    scope: Scope | None = None
    trains: bool = False
    input_needs_gradient: bool = False
    dynamic: str = ""  # "rows": the first size of each input; "all": `dynamic=True` as well.
    decomposes: str = ""  # An export is decomposed "before" or "after" it is folded.
    lifts_numbers: bool = False

    @property
    def copies(self):
        return len(self.steps[0].lengths)

    def names(self, name):
        return any(_names(text, name) for line in self.lines for text in line)

    @functools.cached_property
    def source(self):
        methods = [
            ("__init__(self)", self._constructor()),
            ("forward(self, x, y, own)", self._body()),
        ]
        return "class Model(nn.Module):\n" + "\n".join(
            f"    def {head}:\n{textwrap.indent(body, ' ' * 8)}\n" for head, body in methods
        )

    def _constructor(self):
        state = [f"{name} = {value}" for name, value in STATE.items() if self.names(name)]
        lines = ["super().__init__()"]
        lines += [f"{n} = {value}" for n, value in _COMMON_STATE.items() if _names(str(state), n)]
        lines += [line for line in state if line.startswith("self.")]
        lines.append(f"self.blocks = nn.ModuleList(nn.Module() for _ in range({self.copies}))")
        if own := [f"    {line}" for line in state if line.startswith("m.")]:
            lines += ["for i, m in enumerate(self.blocks):", *own]
        return "\n".join(lines)

    def _body(self):
        carried = [name for name in _CARRIED if self.names(name)]
        lines = ["out, aside = [], []", *(f"{name} = {_CARRIED[name]}" for name in carried)]
        scope = self.scope or Scope("", -1, -1)
        for copy in range(self.copies):
            if copy == scope.start:
                lines += ["outer = x", f"with {scope.context}:"]
            block = [f"m = self.blocks[{copy}]", *[f"e = own[{copy}]"] * self.names("e")]
            block += [line[copy] for line in self.lines if line[copy]]
            indent = "    " * (scope.start <= copy < scope.stop)
            lines.append(textwrap.indent("\n".join(block), indent))
            if copy + 1 == scope.stop:
                lines.append("x = x + outer")
        return "\n".join([*lines, "return [x, *out], aside"])

    def model(self):
        """A new module, with the same weights each time."""
        text, file = _IMPORTS + self.source, "<generated program>"
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        namespace = {"__name__": __name__}
        exec(compile(text, file, "exec"), namespace)
        torch.manual_seed(0)
        return namespace["Model"]()

    def inputs(self, step):
        """New arguments for one step, with the same values each time."""
        generator, sizes = torch.Generator().manual_seed(step), self.steps[step]
        lengths = sizes.lengths if self.names("e") else ()
        x, y, *own = (
            torch.randn(rows, 4, generator=generator) for rows in (sizes.rows, sizes.rows, *lengths)
        )
        return x.requires_grad_(self.trains and self.input_needs_gradient), y, own

    def __str__(self):
        fields = (field.name for field in dataclasses.fields(self) if field.name != "lines")
        settings = (f"# {name} = {getattr(self, name)!r}" for name in fields if getattr(self, name))
        return "\n".join([_IMPORTS, self.source, *settings])


def _names(text, name):
    return re.search(rf"(?<![\w.]){re.escape(name)}\b", text) is not None


def _draw_line(kind, copies, rng):
    texts = expand(rng.choice(HAZARDS[kind]), copies, rng)
    if rng.random() < (0.7 if kind == "breaks" else 0.15):
        only = rng.randrange(copies)
        return tuple(text if copy == only else "" for copy, text in enumerate(texts))
    return texts


def _draw_steps(copies, is_dynamic, rng):
    def lengths():
        if rng.random() < 0.4:
            return (rng.randint(3, 7),) * copies
        return tuple(rng.randint(3, 7) for _ in range(copies))

    if not is_dynamic:
        return (Sizes(3, (5,) * copies),) * 2
    return tuple(Sizes(rows, lengths()) for rows in rng.sample([3, 5, 6, 7], 3))


def _with_small_sizes(steps, rng):
    """The first step is an export's example, and stays."""

    def small(step):
        lengths = tuple(rng.choice([0, 1, 1, length]) for length in step.lengths)
        return Sizes(rng.choice([0, 1, 1, 1, step.rows]), rng.choice([lengths, step.lengths]))

    return steps[0], *map(small, steps[1:])


def _under_autocast(line):
    opening = "with torch.autocast('cpu', torch.bfloat16):\n"
    return tuple(text and opening + textwrap.indent(text, "    ") for text in line)


def draw(seed, kinds=()):
    """The program of this seed, with hazards of these kinds, or of any."""
    rng = random.Random(seed)
    copies = rng.choice([3, 3, 3, 4, 4, 5])
    pool = list(kinds) or [*HAZARDS, *["views", "writes"] * 3, "numbers", "scopes", "autocast"]
    chosen = rng.choices(pool, k=rng.choice([1, 2, 2, 3] if copies < 5 else [1, 2]))
    lines = [_draw_line(kind, copies, rng) for kind in chosen]
    if "autocast" in pool:
        lines = [_under_autocast(line) if rng.random() < 0.12 else line for line in lines]
    if rng.random() < 0.35:
        lines.append(expand(SEPARATOR, copies, rng))
    lines.append(expand(BACKBONE, copies, rng))
    rng.shuffle(lines)

    scope = None
    if "scopes" in pool and rng.random() < (0.4 if "scopes" in chosen else 0.06):
        start, stop = sorted(rng.sample(range(copies + 1), 2))
        scope = Scope(rng.choice(OUTER_SCOPES), start, stop)
    is_dynamic = rng.random() < (0.85 if {"sizes", "symbols"} & set(chosen) else 0.04)
    steps = _draw_steps(copies, is_dynamic := is_dynamic or "small_sizes" in chosen, rng)
    if "small_sizes" in chosen or (is_dynamic and "small_sizes" in pool and rng.random() < 0.3):
        steps = _with_small_sizes(steps, rng)
    needs_gradients = {"unused", "higher_order", "transforms", "sparse"} & set(chosen)
    return Program(
        lines=tuple(lines),
        steps=steps,
        scope=scope,
        trains=rng.random() < (0.9 if needs_gradients else 0.4),
        input_needs_gradient=rng.random() < 0.5,
        dynamic=rng.choice(["rows", "rows", "all"]) if is_dynamic else "",
        decomposes=rng.choices(["", "before", "after"], [80, 8, 12])[0],
        lifts_numbers=rng.random() < (0.7 if "numbers" in chosen else 0.2),
    )
