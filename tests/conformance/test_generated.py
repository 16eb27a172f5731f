"""A quick, seeded part of what generate.py runs, and proof that the comparison can fail."""

import collections
import copy
import functools
import math
import random

import module_trees
import pytest
import torch
from generate import reproducer
from hazards import BACKBONE, HAZARDS, expand
from programs import Program, Sizes, draw
from shrinking import shrink
from targets import TARGETS, Trial

import refold
from refold._fx import naming
from refold._fx.describe import DescribedProgram

# In the last two, a block copies a view with a storage offset into its cache.
INDUCTOR_SEEDS = (2, 6, 20, 78)


@functools.cache
def trial(program, inner):
    return Trial(program, inner)


def check(programs, target, inner):
    counts = collections.Counter()
    for program in programs:
        verdict = trial(program, inner).judge(target)
        if verdict.outcome == "wrong":
            pytest.fail(reproducer(program, target, inner, verdict, seconds=20), pytrace=False)
        counts.update({verdict.outcome: 1, "folded": verdict.is_folded})
    assert counts["right"] >= 0.8 * len(programs), counts
    assert target == "traced" or counts["folded"] >= 0.6 * len(programs), counts


@pytest.mark.parametrize("target", TARGETS)
def test_each_kind_of_hazard(target):
    programs = [draw(seed, [kind]) for seed, kind in enumerate(HAZARDS)]
    check(programs + [draw(seed) for seed in range(100, 108)], target, "aot_eager")


@pytest.mark.parametrize("target", ["graph", "functions"])
def test_views_and_writes_through_inductor(target):
    check([draw(seed, ["views", "writes"]) for seed in INDUCTOR_SEEDS], target, "inductor")


@pytest.mark.parametrize("target", ["graph", "functions"])
def test_functions_with_one_name(target):
    check([program_of(template) for template in HAZARDS["names"][:2]], target, "aot_eager")


def test_the_offset_fault_is_found_without_its_fix(monkeypatch):
    def plan(described, name, target, *arguments, **options):
        target.returns_offsets = True
        return right_plan(described, name, target, *arguments, **options)

    right_plan = DescribedProgram.fold
    monkeypatch.setattr(DescribedProgram, "fold", plan)
    programs = (draw(seed, ["views", "writes"]) for seed in INDUCTOR_SEEDS[2:])
    assert any(Trial(it, "inductor").judge("graph").symptom == "differs" for it in programs)


def test_the_same_name_fault_is_found_without_its_fix(monkeypatch):
    def by_name(target):
        return getattr(target, "__qualname__", str(target)), "function"

    monkeypatch.setattr(naming, "label", by_name)
    assert Trial(draw(2, ["names"])).judge("graph").symptom == "differs"


def program_of(*templates):
    rng = random.Random(0)
    lines = tuple(expand(template, 3, rng) for template in (*templates, BACKBONE))
    return Program(lines, (Sizes(3, (5, 5, 5)),) * 2, trains=True)


@pytest.mark.parametrize(
    ("line", "operator", "replacement", "finding"),
    [
        ("x = x + y.cos()", "cos", "sin", "output 0 differs"),
        ("y.neg_()", "neg_", "neg", "input y differs"),
        ("m.cache.neg_()", "neg_", "neg", "blocks.0.cache differs"),
        ("x = x + m.spare.clone()", "clone", "detach", "gradient of blocks.0.spare differs"),
        ("x = x + y.cos()", "cos", "linalg_inv", "square matrices"),
    ],
)
def test_a_wrong_fold_is_found(monkeypatch, line, operator, replacement, finding):
    def wrong_fold(exported, **_):
        broken = copy.deepcopy(exported)
        for node in broken.graph.nodes:
            if node.target is getattr(torch.ops.aten, operator).default:
                node.target = getattr(torch.ops.aten, replacement).default
        return broken

    monkeypatch.setattr(refold, "fold", wrong_fold)
    program = program_of("x = x + x.erf()", line)
    verdict = Trial(program).judge("memory")
    assert verdict.outcome == "wrong" and finding in verdict.detail


def test_shrinking_keeps_only_what_fails():
    program = program_of("x = x + x.erf()", "y.{neg_~zero_}()", "x = x + y")
    smallest = shrink(program, lambda p: "neg_" in p.source and "zero_" in p.source, math.inf)
    assert [sorted(line) for line in smallest.lines] == [["y.neg_()", "y.zero_()"]]
    assert (len(smallest.steps), smallest.trains) == (1, False)


def test_trees_with_checkpoints_custom_gradients_and_obstacles():
    assert sum(map(module_trees.check, range(17, 25))) >= 6
