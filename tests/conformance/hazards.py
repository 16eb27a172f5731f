"""Lines of Python that make folding dangerous, by kind, for the blocks of generated programs.

A line sees these names, which pass from each block to the next:

    x       the running value, of shape (rows, 4); lines add to it, so no error fades
    v       a value that broadcasts to x; lines read it before they set it, so it crosses blocks
    h       an earlier result of x's shape, which may be written
    y       an input of x's shape without a gradient, which may be written
    out     more outputs; `aside` holds those that the loss leaves out
    e, m    the block's own input, of shape (length, 4), and its own module (see STATE)

Braces hold choices. `{a|b}` is one of them in every copy, `{a~b}` is one of them in a single copy
and another in the rest, and `{a;b}` changes from copy to copy. Whatever is discontinuous reads
inputs, not x, so that a rounding error cannot grow into a false alarm.
"""

import re

# What a line may name, and how the model's constructor makes it.
STATE = {
    "m.weight": "nn.Parameter(torch.randn(4, 4) * 0.4)",
    "m.gain": "nn.Parameter(torch.randn(4) * 0.7)",
    "m.spare": "nn.Parameter(torch.randn(4))",
    "m.cache": "nn.Buffer(torch.randn(3, 4))",
    "m.count": "nn.Buffer(torch.zeros(1, dtype=torch.long))",
    "m.norm": "nn.BatchNorm1d(4)",
    "m.table": "nn.Parameter(torch.randn(2, 4))",
    "self.table": "nn.Parameter(torch.randn(2, 4))",
    "m.tied": "tied",
    "m.window": "nn.Buffer(storage[i : i + 2])",
    "self.shared": "nn.Buffer(torch.randn(3, 4))",
}

BACKBONE = "x = x + ({x @ m.weight|x * m.gain|x * m.gain}).sin() * 0.5"
# No two copies share this line, so a body has to end here.
SEPARATOR = "x = x + x.{sin;cos;tanh;atan;erf}()"

_WIDE = "t = {torch.cat([x, x.cos(), y], 1)|x.repeat(1, 3).sin()}"
_OFFSET_VIEWS = [
    _WIDE + "\nv = {t[:, 8:]|t[:, 1:9:2]|t.narrow(1, 5, 4)|t.split(4, 1)[2]|t.chunk(3, 1)[1]}",
    _WIDE + "\nx = x + t[:, :4] * 0.25\nv = {t[:, 8:]|t.view(-1, 3, 4)[:, 1]|t.flatten()[5:9]}",
    "v = (x.cos() * 2){[1]|[-1]|[1:2]|.select(0, 2)|[2, 1]|.t()[:, 1]|.as_strided((4,), (2,), 3)}",
    "v = torch.stack([x, x.cos()]){.unbind(0)[1]|[1]|.transpose(0, 1)[:, 1]}",
    "v = (x[:, :, None] * x.cos().repeat(1, 2)[:, None]).diagonal({1|2}, 1, 2).sin()",
    "v = (x.cos()[0, :, None] * x.sin()[1].repeat(2)).diagonal({1|3})",
    "v = {torch.complex(x, x.cos())|torch.fft.fft(x.sin())}.imag",
    "v = {y|h|m.cache|m.weight|self.shared}{[1]|[2:3]|.t()[:, 1]}",
]
_OTHER_VIEWS = [
    "v = {x.t().cos().contiguous().t()|x.cos().mean(0).expand_as(x)|x.cos()[:, :1].expand(-1, 4)}",
    "v = {x|h|y}{.view(-1, 4)|.detach()|[:]|.contiguous()|.float()|.t().t()|.reshape(-1, 4)}",
    "h = x.cos() + 1\nv = h{[1]|.view(-1, 4)|[:, 1:2]}",
]
_READ_V = "x = x + v * 0.5\n"
_SCALES = "{0.5;0.3;1.7;-0.1;0.001}"
_NUMBERS = [_SCALES, "{2;3;5;-1;7}", "{1;1.5;2;0.25;3}", "{0.1~0.7}", "{1;-1.0;True;2;1.0}"]
_OPERANDS = "{x.sin()|x.sin()|x.sin().bfloat16()|(y * 4).int()|x.sin().mean()|y.sum().long()}"
_NONZERO = "{x.sin() + 2|(x.sin() + 2).bfloat16()|(y > 0).int() + 1|x.sin().mean() + 2}"
_INVERTIBLE = "t = m.weight @ m.weight.T + torch.eye(4)\n"
_IMAGE = "x.sin()[None, None]"
# Each gives a value that broadcasts to x. Autocast lowers some, widens some and leaves the rest.
_UNDER_AUTOCAST = [
    "{F.linear(x.sin(), m.weight, m.gain)|torch.addmm(y, x.sin(), m.weight)|m.weight.mv(m.gain)}",
    "{torch.einsum('ij,jk', x.sin(), m.weight)|torch.tensordot(x.sin(), m.weight, 1)}",
    "{torch.bmm(x.sin()[None], m.weight[None])[0]|torch.linalg.vecdot(x.sin(), y)[:, None]}",
    f"F.{{conv2d|conv_transpose2d}}({_IMAGE}, m.weight[None, None, :3, :3], padding=1)[0, 0]",
    f"F.scaled_dot_product_attention(*[{_IMAGE}] * 3)[0, 0]",
    "F.prelu(x.sin(), m.gain)",
    "(x.sin() @ m.weight).{softmax(1)|log_softmax(1)|cumsum(1)|exp()|pow(2)|sum(0)|prod(0)}",
    "F.{layer_norm|rms_norm}(x.sin() @ m.weight, (4,))",
    "F.{mse_loss|l1_loss|smooth_l1_loss|huber_loss}(x.sin() @ m.weight, y, reduction='none')",
    "F.{cross_entropy|binary_cross_entropy_with_logits}(x.sin() @ m.weight, y.softmax(1))",
    "F.interpolate((x.sin() @ m.weight)[None], 8, mode={'linear'|'nearest'|'area'})[0, :, ::2]",
    "F.interpolate((x.sin() @ m.weight)[None, None], scale_factor=2, "
    "mode={'bilinear'|'bicubic'})[0, 0, ::2, ::2]",
    "F.pad((x.sin() @ m.weight)[None], (1, 1), {'reflect'|'replicate'})[0, :, :4]",
    "F.{avg_pool3d|max_pool3d|adaptive_avg_pool3d}((x.sin() @ m.weight)[None, None], 1)[0, 0]",
    "torch.{cat|stack}([x.sin() @ m.weight, y]).view(2, -1, 4).mean(0)",
    "torch.{trapezoid|cumulative_trapezoid}(x.sin() @ m.weight, dim=0).sum(0)",
    "torch.{trace|linalg.matrix_norm|linalg.vector_norm}(m.weight @ m.weight)",
    "torch.cdist(x.sin() @ m.weight, m.weight)",
    "torch.fft.{fft|ifft}(x.sin() @ m.weight).real",
    "torch.where(y > 0, x.sin() @ m.weight, {y|0.5})",
    "F.embedding(m.count.expand(4), m.weight @ m.weight)[0]",
]
_AUTOCAST = "with torch.autocast('cpu', torch.bfloat16):\n    v = "
_ROW = "lambda r: (r * m.gain).sin()"

HAZARDS = {
    "views": [
        *(_READ_V + view for view in _OFFSET_VIEWS + _OTHER_VIEWS),
        *(view + "\nout.append(v)" for view in _OFFSET_VIEWS),
        *(view + "\nm.cache[:1].copy_(v.detach().expand_as(x)[:1])" for view in _OFFSET_VIEWS),
    ],
    "writes": [
        "y{.add_(0.5)|.mul_(-1)|[1].zero_()|[:, 1:3].add_(1)|.copy_(x.detach().sin())}\nx = x + y",
        "x = x + y * 0.5\ny.{add_(0.5)|neg_()|t()[1].fill_(2)}",
        "{m.cache|self.shared}.add_(x.detach()[:3].sin())",
        "x = x + m.cache.mean(0)\nm.cache.copy_(x.detach()[:3])",
        "self.shared[{0;1;2}] = x.detach()[0].sin()\nx = x + self.shared.mean(0)",
        "m.cache.index_copy_(0, m.count, x.detach()[:1])\nm.count.add_(1)\nx = x + m.cache.mean(0)",
        "m.window.add_(x.detach()[:2].sin())\nx = x + m.window.mean(0)",
        "h{.add_(x.sin())|.mul_(-0.5)|[0].add_(x[1])|[:, 2:].zero_()}\nx = x + h * 0.5",
        "h.add_(1)\nx = x + h * 0.5\nh = x.cos() * 2",
        "x = x + 1\nx{.mul_(0.9)|[1:].add_(0.5)|.t()[0].neg_()|.relu_()}",
        "t = x.sin() * 2\nv = t[{0|1}]\nt.add_(1)\nx = x + v",
        "v.add_(1)\nx = x + h * 0.5\nh = x.sin() * 2\nv = h{[1]|[:, 2:3]|.view(-1, 4)}",
        "v.mul_(-1)\nx = x + y * 0.5\nv = y{[1]|[:, 2:3]}",
        "torch.add(y, 1, out=y)\nx = x + y.sin()",
        "torch._foreach_add_([y, m.cache], 0.5)\nx = x + y * 0.5 + m.cache[0]",
        # Eager saves none of these for the backward pass, but a compiled body may.
        "x = x + ({h|y} + m.gain).sin()\nh.mul_(0.5)\ny.add_(1)",
        "x = x + (m.cache[0] * 2) * m.gain\nm.cache.neg_()",
        "x = x + y.clone() * m.gain\ny.{neg_|cos_}()",
    ],
    "metadata": [
        "t = x.sin() * 2\nt.t_()\nx = x + t.t()",
        "t = x.sin() * 2\nt.unsqueeze_({0|1})\nx = x + t.reshape(-1, 4)",
        "h.transpose_(0, 1)\nx = x + h.sum(1) * 0.1\nh.transpose_(0, 1)",
        "v.unsqueeze_(0)\nx = x + v[0]\nv = x.cos() * 2",
        "t = x.sin() * 2\nt.detach_()\nx = x + t",
        "t = y * 2\nt.as_strided_((4,), (2,), 1)\nx = x + t",
    ],
    "norms": [
        "x = x + m.norm(x + y) * 0.5",
        "x = x + F.batch_norm(x + y, m.cache[0], m.cache[1], training=True) * 0.5",
        "x = x + F.instance_norm(y.t()[None], m.cache[0], m.cache[1])[0].t()",
        "x = x + F.layer_norm(x, (4,), m.gain) * 0.5",
    ],
    "scopes": [
        "with torch.{no_grad()|enable_grad()}:\n    t = (x * m.gain).cos()\nx = x + t",
        "with torch.set_grad_enabled({True~False}):\n    t = (x * m.gain).cos()\nx = x + t",
        "with torch.no_grad():\n    m.spare.mul_(0.5)\nx = x + m.spare",
        "with torch.autocast('cpu', torch.bfloat16):\n    t = x.sin() @ m.weight\nx = x + t",
        "with torch.autocast('cpu', torch.bfloat16, {True~False}):\n"
        "    t = x.sin() @ m.weight\nx = x + t",
        "with torch.inference_mode():\n    t = y.sin()\nx = x + t",
        "with sdpa_kernel(SDPBackend.MATH):\n    t = x.sin()[None, None]\n"
        "    x = x + F.scaled_dot_product_attention(t, t, t)[0, 0]",
        "x = x + torch.vmap(lambda row: (row * {2|m.gain}).sin().cumsum(0))(x) * 0.5",
    ],
    "higher_order": [
        "x = x + checkpoint(lambda t, g: (t * g).{sin|cos}(), x, m.gain, use_reentrant=False)",
        "x = x + checkpoint(lambda t: t.{sin~cos}() * {0.5|0.25}, x, use_reentrant=False)",
        "x = x + checkpoint(lambda t: F.dropout(t.sin(), 0.5), x, use_reentrant=False)",
        "x = x + torch.cond(y[0, {0;1;2}] > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))",
        "x = x + torch.cond(y[0, 0] > 0, lambda t: t.{sin~tanh}(), lambda t: t.{cos~erf}(), (x,))",
        "x = x + {Steep|Reversed}.apply(x)",
        "x = x + {Steep~Reversed}.apply(x)",
    ],
    "custom": [
        "x = x + accumulate(y, {m.cache|self.shared})",
        "bump({y|m.cache|y[1]})\nx = x + y * 0.5 + m.cache[0]",
        "t = y * 2\nbump(t)\nx = x + t",
        "x = x + {wave|other_wave}(x)",
        "x = x + {wave~other_wave}(x)",
    ],
    "linalg": [
        _INVERTIBLE + "x = x + x.sin() @ torch.linalg.{inv|cholesky}(t)",
        _INVERTIBLE + "x = x + torch.linalg.solve(t, m.gain)",
        _INVERTIBLE + "x = x + torch.linalg.{slogdet(t)[1]|eigvalsh(t)|inv_ex(t)[0][1]}",
    ],
    "conjugates": [
        _READ_V + "v = {torch.fft.ifft(x)|torch.complex(x.sin(), y).conj()}.imag",
        "t = torch.complex(x.sin(), y){.conj()~.clone()}\nx = x + (t * t).imag * 0.25",
        "t = torch.fft.ifft(x)\ny.mul_(-1)\nx = x + t.imag + y",
        "x = x + (v * 1).real\nv = torch.complex(x.sin(), y).conj()\nv = v * {1j|2}",
    ],
    "draws": [
        "x = x + {torch.rand(4)|torch.randn_like(x)|F.dropout(x.sin(), 0.5)|torch.randperm(4)}",
        "x = x + torch.empty(4).{uniform_|normal_|bernoulli_}()",
        "out.append((y + torch.rand(4)).sin().cos() * 2)",
        "{torch.rand(4)|F.dropout(x, 0.5)}\nx = x + torch.rand(4)",
        "torch.randn(3)",
    ],
    "unused": [
        "({x|m.spare} * 0).{sqrt|log}()",
        "out.append(({x|m.spare} * 0).sqrt().detach())",
        "x = x + v.detach()\nv = ({x|m.spare} * 0).sqrt()",
        "x = x + v\nv = {x.cos()|m.spare * 2|x.cos() * m.spare}",
        "t = (x * 0).sqrt()\n{out.append(t.detach())~pass}",
        "t = (x.sin() * m.spare).cos()\n{out.append(t)~pass}",
        "aside.append({m.spare * 2|(m.spare * 0).sqrt()|x.cos()})",
        "x = x + (x * m.spare).sin(){.detach()~.clone()}",
        "t = (x + y).{max|sort}(1)\nout.append(t[0])",
    ],
    "tied": [
        "x = x + (x @ m.tied).sin()",
        "x = x + (x @ {m.tied~m.weight}).sin()",
        "x = x + (x @ m.tied).sin() * (y @ {m.tied~m.weight}).cos()",
        "x = x + x.sin() * {x~y~h}.cos()",
    ],
    "near_misses": [
        "x = x + x.sin().clamp({min~max}=0.25)",
        "x = x + torch.{minimum~maximum}(x.sin(), y)",
        "t = (y > 0) + {1~1.0~True}\nout.append(t)\nx = x + t",
        "t = torch.full((4,), {1~1.0~True})\nout.append(t)\nx = x + t",
        "x = x + torch.copysign(x.sin(), torch.full_like(y, {0.0~-0.0}))",
        "x = x + (1 / (y.abs() * {0.0~-0.0})).sign()",
        "x = x + x.sin().to(torch.{float64~float32~bfloat16}).float()",
        "x = x + {x.sin() - y~y - x.sin()}",
        "x = x + x.softmax({0~1})",
        "x = x + F.gelu(x.sin() * 3, approximate={'none'~'tanh'})",
        "x = x + torch.div(y, 0.3, rounding_mode={'floor'~'trunc'~None}) * 0.2",
        "x = x + torch.tensor([1.0, 2.0, {3.0~-3.0}, 0.5])",
        "x = x + x.sin()[{0~1}]",
    ],
    "names": [
        # At a size of five both poolings give two elements, so their shapes do not tell them apart.
        "x = x + F.{max_pool2d~adaptive_max_pool2d}(y.repeat(2, 2)[None, :5, :5], 2).mean()",
        "x = x + F.{max_pool1d~adaptive_max_pool1d}(y.repeat(1, 2)[:, :5], 2).mean()",
        "x = x + {torch~torch.special}.softmax(x, 1) + {torch~torch.linalg}.norm(y) * 0.1",
        "x = x + {torch~torch.linalg}.diagonal(y[:2].view(2, 2, 2)).flatten()",
        "x = x + {rising~falling}(x)",
    ],
    "numbers": [
        *(f"t = {_OPERANDS} {{+|-|*|/}} {n}\nout.append(t)\nx = x + t.sin()" for n in _NUMBERS),
        *(f"t = {n} {{+|-|*|/}} ({_NONZERO})\nout.append(t)\nx = x + t.sin()" for n in _NUMBERS),
        f"x = x + x.sin() * {_SCALES}",
        f"x = x + torch.{{add|sub}}(x.sin(), {_SCALES}, alpha={{2|0.5}})",
        f"x = x + torch.add(x.sin(), y, alpha={_SCALES})",
        f"t = {_OPERANDS} * 1.0\nt.{{add_|sub_|mul_|div_}}({_SCALES})\nout.append(t)",
        "out.append((y * 4).{int|long}() {+|*} {16777217;3;2147483647;-5;100000001})",
        "out.append(y.double() {+|*|/} {0.1;1e-50;0.3;1e50;0.7})",
    ],
    "sizes": [
        "x = x + x.sin().sum(0) / x.size(0)",
        "x = x + torch.arange(x.size(0))[:, None] * 0.1",
        "x = x + torch.cat([x, y]).sin().view(2, -1, 4).mean(0)",
        "x = x + x.sin().flatten()[x.size(0) :][:4]",
        "x = x + x.sin() * x.size(0) ** -0.5",
        "x = x + (x.sin() if x.size(0) % 2 else x.cos())",
    ],
    "symbols": [
        "x = x + (e * m.gain).sin().{sum|mean}(0)",
        "x = x + e.sin().sum(0) / e.size(0)",
        "x = x + (x @ e.t()).softmax(1) @ e",
        "t = torch.cat([e, x.sin()])\nout.append(t)\nx = x + t.mean(0)",
        "x = x + e{[:3]|[-4:]|[1::2]|[2:5]}.sin().sum(0)",
        "x = x + e.{chunk(2)[1]|split(3)[-1]|t().reshape(-1, 4)|unfold(0, 2, 2)[..., 0]}.sum(0)",
        "x = x + F.{avg_pool1d|adaptive_avg_pool1d}(e.t(), 2).sum(1)",
        "x = x + (e.sum(0) if e.size(0) {> 3|% 2|== x.size(0)} else e.mean(0))",
        "x = x + e[{1:|2:}].squeeze(0).sum(0).sin()",
    ],
    "data_dependent": [
        "x = x + x[y > 0].sin().sum() * 0.2",
        "x = x + (y > {0|0.5}).nonzero().sum() * 0.1",
        "x = x + x.sin() * (y > 0).sum().item() * 0.1",
        "x = x + v.sum() * 0.1\nv = x.sin()[y[:, 0] > 0]",
        "n = (y > 0).sum().item()\ntorch._check(n >= 0)\nx = x + torch.ones(n).sum() * 0.1",
    ],
    "breaks": ["torch._dynamo.graph_break()"],
    "transforms": [
        f"x = x + torch.vmap({_ROW}, {{0|in_dims=0, out_dims=0|chunk_size=2}})(x)",
        f"x = x + torch.vmap(torch.vmap({_ROW}))(x[None])[0]",
        f"x = x + torch.func.grad({_ROW}.sum())(x) * 0.5",
        f"x = x + torch.func.grad_and_value({_ROW}.mean())(x)[{{0|1}}]",
        f"x = x + torch.vmap(torch.func.grad({_ROW}.sum()))(x) * 0.5",
        f"t, back = torch.func.vjp({_ROW}, x)\nx = x + {{t|back(y)[0]}} * 0.5",
        f"x = x + torch.func.jvp({_ROW}, (x,), (y,))[{{0|1}}] * 0.5",
        f"x = x + torch.func.{{jacrev|jacfwd}}({_ROW})(x.mean(0)).sum(0) * 0.5",
        f"x = x + torch.func.hessian({_ROW}.sum())(x.mean(0)).sum(0) * 0.25",
        "x = x + torch.func.functionalize(lambda t: t.sin().mul_(m.gain))(x)",
        _READ_V + f"v = torch.{{vmap|func.grad}}({_ROW}.sum())(x).mean()",
        "with torch.enable_grad():\n    t = y.detach().requires_grad_()\n"
        "    (t,) = torch.autograd.grad((t * m.gain).sin().sum(), t, create_graph={True|False})\n"
        "x = x + t * 0.5",
    ],
    "sparse": [
        "x = x + F.embedding((y[:, 0] > 0).long(), m.table, sparse=True).sin()",
        "x = x + F.embedding((y[:, 0] > 0).long(), m.table, sparse={True~False}).sin()",
        "x = x + F.embedding_bag((y > 0).long(), m.table, mode={'sum'|'mean'}, sparse=True).sin()",
        "x = x + m.table.gather(0, (y > 0).long(), sparse_grad=True).sin()",
        _READ_V + "v = F.embedding((y[:, 1] > 0).long(), self.table, sparse=True).cos()",
        "x = x + F.embedding(m.count, m.table, sparse=True) * m.table[1]",
    ],
    "autocast": [
        *(_READ_V + _AUTOCAST + value for value in _UNDER_AUTOCAST),
        *(_AUTOCAST + value + "\nout.append(v)" for value in _UNDER_AUTOCAST),
    ],
    "small_sizes": [
        "x = x + x.sin().sum(0) / max(x.size(0){| - 1}, 1)",
        "x = x + x.sin() * min(x.size(0), {1|2|3}) * 0.25",
        "x = x + (x.sin() - x.sin().mean(0) if x.size(0) {> 1|!= 1|> 0|>= 2} else x.cos())",
        "x = x + x.sin() * x.squeeze().dim() * 0.25",
        "t = x.sin(){[1:]|[:2]|[:-1]|[::2]}\nx = x + t.sum(0) * 0.25 + t.size(0) * 0.1",
        "x = x + x.sin().t().{contiguous()|clone()|reshape(4, x.size(0))}.t()",
        "t = x.sin()[:1]\nx = x + (t.expand(x.size(0), 4) if x.size(0) != 1 else t)",
        "x = x + F.interpolate(x.sin().t()[None], x.size(0) * 2, mode='linear', "
        "align_corners={True|False})[0].t()[::2]",
        "x = x + (e.sin().sum(0) / e.size(0) if e.numel() else 1)",
        "x = x + e.sin().{squeeze(0)|flip(0)|cumsum(0)|roll(1, 0)}.sum(0) * 0.25",
    ],
}

# These are opened around several blocks.
OUTER_SCOPES = [
    "torch.no_grad()",
    "torch.autocast('cpu', torch.bfloat16)",
    "torch.inference_mode()",
    "sdpa_kernel(SDPBackend.MATH)",
]


def expand(template, copies, rng):
    """Makes the template's choices, and returns its text for each copy."""
    texts = [""] * copies
    odd_one = rng.randrange(copies)
    for index, part in enumerate(re.split(r"[{}]", template)):
        if index % 2 == 0:
            chosen = [part] * copies
        elif "~" in part:
            usual, odd = rng.sample(part.split("~"), 2)
            chosen = [odd if copy == odd_one else usual for copy in range(copies)]
        elif ";" in part:
            options = rng.sample(part.split(";"), part.count(";") + 1)
            chosen = [options[copy % len(options)] for copy in range(copies)]
        else:
            chosen = [rng.choice(part.split("|"))] * copies
        texts = [text + choice for text, choice in zip(texts, chosen, strict=True)]
    return tuple(texts)
