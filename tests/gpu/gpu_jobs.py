"""The jobs that people do, compiled, against eager."""

import functools

import gpu_models
import torch
from torch.utils._pytree import tree_leaves

import refold


@torch.no_grad()
def infers(compile, device):
    model, _ = gpu_models.llama(device)
    run = compile(model)
    # A CUDA graph is recorded in the second call, and replayed from the third.
    return [run(gpu_models.tokens(device) - step % 3).logits.clone() for step in range(4)]


@torch.no_grad()
def changes_its_sizes(compile, device):
    run = compile(gpu_models.llama(device)[0])
    return [run(gpu_models.tokens(device, *it)).logits for it in ((2, 8), (3, 11), (4, 5), (1, 6))]


def _trains(compile, model, x, dtype=None):
    run, seen = compile(model.train()), []
    for _ in range(3):
        model.zero_grad()
        with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
            output = run(x)[0].float()
        weights = torch.arange(output.numel(), device=x.device).cos().view(output.shape)
        (output * weights).sum().backward()
        seen.append([it.clone() for it in (output, *(p.grad for p in model.parameters()))])
    return seen, list(model.buffers())


def trains(compile, device):
    return _trains(compile, *gpu_models.llama(device))


def trains_under_autocast(compile, device):
    return _trains(compile, *gpu_models.llama(device), torch.bfloat16)


def trains_a_convnet(compile, device):
    # TF32 would hide an error of a thousandth.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return _trains(compile, *gpu_models.resnet(device))


def generates(compile, device):
    model, prompt = gpu_models.llama(device)
    model.forward = compile(model.forward)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(
        prompt, max_new_tokens=5, min_new_tokens=5, use_cache=True, **options
    ).logits


def _check(job, compile, device):
    want, got = job(lambda model: model, device), job(compile, device)
    tolerance = 0.1 if job is trains_under_autocast else 2e-3
    for mine, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        limit = tolerance * max(theirs.abs().max().item(), 0.1)
        torch.testing.assert_close(mine, theirs, rtol=0, atol=limit)


def job_checks(device, inner):
    compile = functools.partial(refold.compile, inner=inner)
    backend = functools.partial(torch.compile, backend=refold.backend(inner))
    everyday = (infers, changes_its_sizes, trains, trains_under_autocast, trains_a_convnet)
    ways = [("compile", compile, (*everyday, generates)), ("backend", backend, (infers, trains))]
    if inner == "inductor":
        ways += [
            (f"{name} with reduce-overhead", functools.partial(way, mode="reduce-overhead"), jobs)
            for name, way, jobs in (
                ("compile", compile, (infers, trains)),
                ("backend", backend, [infers]),
            )
        ]
    return {
        f"{job.__name__}, {name}": functools.partial(_check, job, way, device)
        for name, way, jobs in ways
        for job in jobs
    }
