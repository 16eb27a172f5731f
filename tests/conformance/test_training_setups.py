"""The set-ups of `bench/training_setups.py` through real Inductor, against eager."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).resolve().parents[2] / "bench"
OBSTACLES = {
    "ddp": ["runs DistributedDataParallel uncompiled.*nothing to change"],
    "fsdp": [
        "the hooks of FSDPLlama.*FSDP's, can stay",
        r"the hooks of model\.layers.*cannot trace",
    ],
    "tensor_parallel": ["_proj to torch.compile.*subclass DTensor"],
}


def compare(kind, inner):
    import torch
    from real_models import assert_close
    from torch.distributed.tensor import DTensor
    from training_setups import SETUPS

    import refold

    def observe(compile):
        setup, seen = SETUPS[kind](layers=6, width=64, batch=4, tokens=12), []
        compiled = compile(setup.whole())
        for step in range(3):
            setup.reset()
            torch.manual_seed(step)
            loss = setup.step(compiled)
            gradients = [it.grad for it in setup.model.parameters() if it.grad is not None]
            seen.append((loss, [it.to_local() if type(it) is DTensor else it for it in gradients]))
        assert seen[-1][1]
        return seen

    want = observe(lambda model: model)
    # By default Inductor rounds to bfloat16 only between kernels, and not after every operator.
    as_eager = {"fallback_random": True, "emulate_precision_casts": True}
    with torch._inductor.config.patch(as_eager), refold.record() as reports:
        got = observe(lambda model: refold.compile(model, inner=inner))
    assert_close(got, want, 0.01 if kind == "trainer" else 1e-4)
    causes = [cause for report in reports if not report.nodes for cause in report.fallbacks]
    assert all(
        re.search(words, cause)
        for words, cause in zip(OBSTACLES.get(kind, ()), causes, strict=True)
    ), causes
    parts = [part for report in reports for part in report.parts]
    assert sum(part.nodes for part in parts) > 30
    print(sum(part.nodes for part in parts if part.origin != "earlier graph"), "nodes compiled")


@pytest.mark.parametrize("inner", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["trainer", "ddp", "fsdp", "tensor_parallel"])
def test_losses_and_gradients(kind, inner):
    subprocess.run([sys.executable, __file__, kind, inner], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "whisper", "vit"])
def test_losses_and_gradients_of_architectures(kind):
    subprocess.run([sys.executable, __file__, kind, "inductor"], check=True)


# In a process of its own, since ranks are forked and a trainer sets state for the whole process.
if __name__ == "__main__":
    sys.path.append(str(BENCH))
    from training_setups import on_each_rank

    on_each_rank(sys.argv[1], lambda: compare(*sys.argv[1:]))
