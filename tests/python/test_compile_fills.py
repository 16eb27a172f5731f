"""A new tensor is filled with values that need a gradient."""

import pytest
import torch
from compiling import agree, with_middle

import refold


def by_rows(_layer, hidden):
    result = torch.empty_like(hidden)
    for row in range(5):
        result[row] = hidden[row] * ((result[row - 1] * 2).sin() if row else 2)
    return result


def summed(layer, hidden):
    total, penalty = torch.zeros(hidden.shape), torch.tensor(0.0)
    before = total + 1
    for power in layer.powers:
        total += hidden**power
        penalty += hidden.mean()
    return total * before + penalty


def scattered(_layer, hidden):
    result = torch.ones(hidden.shape, dtype=torch.bfloat16)
    result[0] = -0.0
    result.index_add_(0, torch.tensor([1, 1]), hidden[:2].sign().bfloat16())
    result[1:, :4] = hidden[1:, 4:].round()
    return result * hidden


def with_an_older_view(_layer, hidden):
    result = torch.zeros(hidden.shape)
    first = result[0]
    result[:, :4] = hidden[:, 4:]
    return result + first


def through_a_view(_layer, hidden):
    result = torch.zeros(hidden.shape)
    result[0] += hidden[1]
    return result


@pytest.mark.parametrize(
    ("middle", "inner"),
    [*((it, "aot_eager") for it in (by_rows, summed, scattered)), (by_rows, "inductor")],
)
def test_it_is_carried_and_shared(middle, inner, channel):
    model = with_middle(middle)
    assert agree(model, torch.randn(5, 8), inner=inner, tolerance=1e-4, fullgraph=True) == []
    assert "reused body" in channel.text and "left whole" not in channel.text


@pytest.mark.parametrize("middle", [with_an_older_view, through_a_view])
def test_another_view_of_its_memory_is_an_obstacle(middle):
    (warning,) = agree(with_middle(middle), torch.randn(5, 8))
    assert "through one of its views" in warning


@pytest.mark.parametrize("keeps_it", [True, False])
def test_a_view_that_the_caller_sees_gets_the_values(keeps_it):
    given, kept = torch.zeros(2, 2), []

    def fill(weight):
        base = torch.zeros(2, 2) if keeps_it else given
        kept.append(base)
        row = base[0]
        row[:] = weight
        return row * 2

    with pytest.warns(UserWarning, match="through one of its views"):
        refold.compile(fill, inner="aot_eager")(torch.ones(2, requires_grad=True))
    assert kept[0].tolist() == [[1, 1], [0, 0]] and kept[0].requires_grad
