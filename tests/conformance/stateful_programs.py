"""Seeded models whose Python reads and writes state in many ways, and a driver that changes it.

A program is source text. It is run twice, for a world that is compiled and one that is not. Both
get the same calls and the same changes, and their results and whole heaps must stay equal.
"""

import collections
import contextlib
import contextvars
import io
import random
import types

import numpy as np
import torch

import refold

PRELUDE = """
import collections, contextvars, dataclasses, functools, math, operator, types
import numpy as np, torch
from torch import nn

G = 1.5
TABLE = {"a": 2, "b": [1.0, 3]}
VARIABLE = contextvars.ContextVar("variable")
VARIABLE.set(2)
package = types.ModuleType("package")
package.inner = types.ModuleType("inner")
package.inner.level = 3

class Slots:
    __slots__ = ("p", "q")

@dataclasses.dataclass
class Config:
    gain: float = 0.5
    mode: int = 1
    factor = 2

    @property
    def twice(self):
        return self.gain * 2

    def method(self):
        return 1

Pair = collections.namedtuple("Pair", "left right")

def closure():
    held = 2
    def get(default=1):
        return held + default
    def put(value):
        nonlocal held
        held = value
    return get, put

get_held, put_held = closure()

def set_global(value):
    global G
    G = value

class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))
        self.number, self.flag, self.word, self.unused = 2, True, "a", 0
        self.config, self.slots, self.pair = Config(), Slots(), Pair(1, 0.25)
        self.slots.p = 3
        self.space = types.SimpleNamespace(u=1, deep=Box(next=Box(next=Box(v=0.75))))
        self.items, self.other, self.log = [1, 2.5], [4, 1], []
        self.ordered = collections.OrderedDict(x=1, y=2)
        self.counts = collections.defaultdict(int, k=1)
        self.queue, self.tags = collections.deque([1, 2], maxlen=3), {1, 2}
        self.array, self.kept = np.ones(2), torch.ones(3)
        self.act = torch.tanh

    def forward(self, x, box, n, t=1.0):
        m = self
        x = m.layer(x)
"""

# How to read a number, and how to write one.
PLACES = [
    ("G", "set_global({})"),
    ("TABLE['a']", "TABLE['a'] = {}"),
    ("TABLE['b'][1]", "TABLE['b'][1] = {}"),
    ("TABLE.get('c', 1)", "TABLE.update(c={})"),
    ("VARIABLE.get()", "VARIABLE.set({})"),
    ("package.inner.level", "package.inner.level = {}"),
    ("get_held()", "put_held({})"),
    ("m.number", "m.number = {}"),
    ("getattr(m, 'num' + 'ber')", "setattr(m, 'num' + 'ber', {})"),
    ("getattr(m, 'late', 1)", "m.late = {}"),
    ("vars(m.config)['gain']", "m.config.gain = {}"),
    ("m.config.twice", "object.__setattr__(m.config, 'gain', {})"),
    ("m.config.factor", "Config.factor = {}"),
    ("m.config.factor", "m.config.factor = {}"),
    ("m.config.__dict__.get('mode')", "m.config.__dict__['mode'] = {}"),
    ("operator.attrgetter('config.mode')(m)", "m.config.mode = {}"),
    ("m.slots.p", "m.slots.p = {}"),
    ("getattr(m.slots, 'q', 2)", "m.slots.q = {}"),
    ("m.pair.right", "m.pair = m.pair._replace(right={})"),
    ("m.space.u", "m.space.u = {}"),
    ("m.space.deep.next.next.v", "m.space.deep.next = Box(next=Box(v={}))"),
    ("m.items[0]", "m.items[0] = {}"),
    ("sum(m.other)", "m.other[:] = [m.other[-1], {}]"),
    ("next(iter(m.ordered.values()))", "m.ordered['x'] = {}"),
    ("m.counts['z']", "m.counts['z'] = {}"),
    ("m.queue[0]", "m.queue.append({})"),
    ("float(m.array[1])", "m.array[1] = {}"),
    ("getattr(m.layer.weight, 'scale', 1)", "m.layer.weight.scale = {}"),
    ("box.value", "box.value = {}"),
    ("box.parts['w']", "box.parts = dict(box.parts, w={})"),
]
READS = [
    *("n", "t", "x.shape[0]", "len(m.tags)", "m.config.method()", "(m.items is m.other)"),
    *("(m.word == 'a')", "(m.flag is True)", "(3 in m.tags)", "hasattr(m, 'late')"),
]
STATEMENTS = [
    "x = m.act(x)",
    "x = x + m.kept",
    "m.kept = x.detach().sum(0).tanh()",
    "m.kept.mul_(0.5)",
    "m.total = m.total * 0.5 + x.detach().mean(0)",
    "m.layer.bias.data = m.layer.bias.data * 0.5",
    "m.log.append(x.detach().sum())",
    "m.log.append((n, x.shape[0]))",
    "m.flag = True",
    "m.flag = not m.flag",
    "m.ordered.move_to_end('x')",
    "m.tags.add(3)",
    "m.items, m.other = m.other, m.items",
    "m.__dict__.pop('late', None)",
    "box.rows = torch.cat([box.rows[-3:], x.detach()])",
    "x = x + box.rows.sum(0).tanh()",
    "box.me = Box(owner=box, items=m.items)",
    "print('step', n, f'{t:.2f} {x.shape[0]}')",
    "m.number += 1",
]
CHANGES = [
    "m.word = 'b' if m.word == 'a' else 'a'",
    "m.flag = False",
    "m.unused += 1",
    "m.other = m.items",
    "m.other = list(m.other)",
    "m.act = torch.sin if m.act is torch.tanh else torch.tanh",
    "m.kept = torch.full((3,), 0.25)",
    "m.kept = m.total",
    "m.tags ^= {3}",
    "m.ordered.move_to_end(next(iter(m.ordered)))",
    "m.__dict__.pop('late', None)",
    "vars(m.config).pop('factor', None)",
    "Config.method.__code__ = (lambda self: 2).__code__",
    "Config.method = lambda self: 3",
    "get_held.__defaults__ = (4,)",
    "m.config = Config(m.config.gain, 2)",
    "m.log.clear()",
    "m.layer.register_forward_hook(lambda _m, _i, y: y * G)",
    "box = Box(value=1, parts={'w': 2}, rows=torch.ones(2, 3))",
]
VALUES = [0, 1, 2, 3, 5, -2, 0.5, 0.25, 1.0, 2.75, -1.5]


def _number(chance):
    read = chance.choice(PLACES)[0] if chance.random() < 0.7 else chance.choice(READS)
    forms = ["{}"] * 6 + ["({} + 1)", "abs({})", "max({}, 1)", "round({})", "math.cos({})"]
    return chance.choice(forms).format(read)


def _statement(chance):
    number = _number(chance)
    return chance.choice(
        [
            f"x = (x * {number}).tanh()",
            f"x = ({number} * 1 - x).sin()",
            f"x = x.cos() if {number} > 1 else x + 1",
            f"x = x + isinstance({number}, int)",
            f"x = x + x[: int({number}) % 3].sum()",
            chance.choice(PLACES)[1].format(f"({number} + {_number(chance)}) % 7"),
            chance.choice(PLACES)[1].format(chance.choice(VALUES)),
            chance.choice(STATEMENTS),
            chance.choice(STATEMENTS),
        ]
    )


def source_of(seed):
    chance = random.Random(seed)
    lines = [_statement(chance) for _ in range(chance.randint(3, 7))]
    result = chance.choice(["x", f"x, {_number(chance)}", "Box(x=x, box=box, items=[m.items, x])"])
    return lines + [f"return {result}"]


def picture(value, seen):
    """All of an object, with which of its parts are one."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, int | float | str):
        return type(value).__name__, repr(value)
    if isinstance(value, tuple):
        return type(value).__name__, [picture(item, seen) for item in value]
    if id(value) in seen:
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        # AOTAutograd marks the sizes of its results that are dynamic.
        own = {name: it for name, it in vars(value).items() if not name.startswith("_dynamo")}
        return value.detach().clone(), picture(own, seen)
    if isinstance(value, dict):
        return [(key, picture(item, seen)) for key, item in value.items()]
    if isinstance(value, list | collections.deque):
        return [picture(item, seen) for item in value]
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, contextvars.ContextVar):
        return picture(value.get(), seen)
    if isinstance(value, types.FunctionType):
        return [picture(cell.cell_contents, seen) for cell in value.__closure__ or ()]
    names = getattr(value, "__slots__", None) or sorted(getattr(value, "__dict__", ()))
    names = [name for name in names if not name.startswith("__") and "hooks" not in name]
    return [(name, picture(getattr(value, name, None), seen)) for name in names]


def _is_same(a, b):
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, 1e-3, 1e-4)
    if isinstance(a, list | tuple) and type(a) is type(b):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return type(a) is type(b) and a == b


class World:
    def __init__(self, lines, wrap):
        self.names = names = {"__name__": __name__}
        text = PRELUDE + "".join(f"        {line}\n" for line in lines)
        exec(compile(text, "program.py", "exec"), names)
        torch.manual_seed(0)
        names["m"] = names["Model"]()
        exec(CHANGES[-1], names)
        self._run = wrap(names["m"])

    def call(self, x, n, t):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            result = self._run(x.clone(), self.names["box"], n, t=t)
        roots = ["G", "TABLE", "VARIABLE", "package", "get_held", "m", "box"]
        heap = [result, self.names["Config"].factor, *map(self.names.get, roots)]
        return out.getvalue(), picture(heap, {})


def check(seed, calls=8, inner="eager"):
    """Returns how the program has gone wrong, or None. It must stay on refold's own tracer."""
    lines, chance = source_of(seed), random.Random(-seed)
    options = {"inner": inner, "fullgraph": True, "recompile_limit": 100}
    worlds = World(lines, lambda it: it), World(lines, lambda it: refold.compile(it, **options))
    writes = [write for read, write in PLACES if any(read in line for line in lines)]
    history, rows, n, t = [], 2, 2, 1.0
    for _ in range(calls):
        x = torch.linspace(-1, 1, rows * 3).view(rows, 3)
        history.append(f"call({rows}, {n}, {t})")
        want, got = (world.call(x, n, t) for world in worlds)
        if not _is_same(got, want):
            return "\n".join([f"seed {seed}", *lines, "after", *history])
        for _ in range(chance.choice([0, 1, 1, 2])):
            write = chance.choice(writes or [PLACES[0][1]]).format(chance.choice(VALUES))
            history.append(chance.choice([write, chance.choice(CHANGES)]))
            for world in worlds:
                exec(history[-1], world.names)
        if chance.random() < 0.3:
            rows, n, t = (
                chance.choice([1, 2, 4, 5]),
                chance.choice(VALUES[:6]),
                chance.choice(VALUES),
            )
    return None
