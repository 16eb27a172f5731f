"""What the rules and the table of hidden effects know keeps a folded file right."""

import subprocess
import sys

import pytest
import torch
import torch.autograd.forward_ad as forward_ad

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 6)


class Blocks(torch.nn.Module):
    """Three copies of a block that may use and change `state`, under a transform."""

    def __init__(self, block, transform=lambda function, x: function(x)):
        super().__init__()
        self.block, self.transform = block, transform

    def forward(self, x, state):
        def copies(x):
            for _ in range(3):
                x = (self.block((x * 3 - 1).cos() + x, state) / 2).tanh() * x + 1
            return x

        return self.transform(copies, x)


@pytest.fixture
def folded_calls(tmp_path):
    """Folds the model's file, compares it with the model, and counts the calls of bodies."""

    def check(model):
        given, folded = tmp_path / "given.pt2", tmp_path / "folded.pt2"
        torch.export.save(torch.export.export(model, (X, torch.ones(6))), given)
        subprocess.run([sys.executable, "-m", "refold", "fold", given, "-o", folded], check=True)
        program = torch.export.load(folded)
        got, want = torch.ones(6), torch.ones(6)
        torch.testing.assert_close((program.module()(X, got), got), (model(X, want), want))
        return sum(n.target is torch.ops.higher_order.invoke_subgraph for n in program.graph.nodes)

    return check


def through_jvp(function, x):
    return torch.func.jvp(function, (x,), (x + 2,))[1]


def through_dual_level(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 2))).tangent


@pytest.mark.parametrize("transform", [through_jvp, through_dual_level])
def test_no_region_is_cut_inside_forward_mode(folded_calls, transform):
    assert folded_calls(Blocks(lambda x, _: x.sin(), transform)) == 0


@pytest.mark.parametrize(
    "lazy",
    [
        torch.fft.ifft,
        lambda x: torch.fft.ihfft(x, 10),
        lambda x: torch.fft.ihfftn(x, [10]),
        lambda x: torch.svd(torch.complex(x, x + 1)[None])[2][:, 0],
        lambda x: torch.vdot(x * 1j, (x + 1j).conj()),
    ],
)
@pytest.mark.parametrize("part_first", [False, True])
def test_a_lazy_conjugation_or_negation_crosses_no_boundary(folded_calls, lazy, part_first):
    def block(x, state):
        result = lazy(x).imag if part_first else lazy(x)
        # A write stays in the caller, so a region would end here.
        state.neg_()
        return (result if part_first else result.imag) + state

    assert folded_calls(Blocks(block)) > 0


def test_a_complex_literal_is_a_constant_like_any_other(folded_calls):
    assert folded_calls(Blocks(lambda x, _: (x * (1 - 2j)).abs())) == 3


@pytest.mark.parametrize(
    "writing",
    [
        lambda x, mean, var: torch.batch_norm(x, None, None, mean, var, True, 0.5, 1e-5, False),
        lambda x, mean, var: x + torch.batch_norm_update_stats(x, mean, var, 0.5)[0],
    ],
)
def test_a_write_that_no_schema_declares_stays_in_the_caller(tmp_path, folded_calls, writing):
    model = Blocks(lambda x, state: writing(x.view(2, 3), state[:3], state[3:]).flatten())
    assert folded_calls(model) > 0
    targets = [node.target for node in torch.export.load(tmp_path / "folded.pt2").graph.nodes]
    assert sum("batch_norm" in str(target) for target in targets) == 3
