"""Runs a program's steps, records all that a caller could see, and compares such records."""

import dataclasses
import gc
import traceback

import torch


@dataclasses.dataclass
class Observation:
    """What was seen after each step that ran, by name, and the error that ended the run."""

    steps: list[dict] = dataclasses.field(default_factory=list)
    error: Exception | None = None


def observe(program, prepare):
    """`prepare()` gives the function to call, and the module that holds its state.

    The state is put back afterwards, since programs share it with what they were folded from.
    """
    observation, initial = Observation(), []
    with torch._C._PreserveDispatchKeyGuard():
        try:
            with torch.set_grad_enabled(program.trains):
                run, module = prepare()
                initial = [
                    (t, t.detach().clone()) for t in (*module.parameters(), *module.buffers())
                ]
                for step in range(len(program.steps)):
                    observation.steps.append(_run_step(program, step, run, module))
        except Exception as error:
            observation.error = error
            _free_frames(error)
    for tensor, value in initial:
        tensor.grad = None
        tensor.detach().copy_(value)
    return observation


def _free_frames(error):
    """A trace that fails in inference mode leaves its guard behind. If that were freed during a
    later program, it would put the dispatch keys of this trace back."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


def _run_step(program, step, run, module):
    x, y, own = program.inputs(step)
    torch.manual_seed(step)
    outputs, aside = run(x, y, own)
    seen = {f"output {i}": output for i, output in enumerate([*outputs, *aside])}
    seen |= {f"{name} needs a gradient": torch.tensor(t.requires_grad) for name, t in seen.items()}
    seen["grad mode"] = torch.tensor(torch.is_grad_enabled())
    seen["next draw"] = torch.rand(2)
    if program.trains and (terms := [_loss(t) for t in outputs if t.requires_grad]):
        # Later steps leave results unused, whose part of the backward pass must add nothing.
        sum((terms, terms[-1:], terms[:1])[step % 3]).backward()

    parameters = dict(module.named_parameters(remove_duplicate=False))
    seen |= {"input x": x, "input y": y} | {f"input own[{i}]": e for i, e in enumerate(own)}
    seen |= parameters | dict(module.named_buffers(remove_duplicate=False))
    seen |= {f"gradient of {name}": t.grad for name, t in {"x": x, **parameters}.items()}
    seen |= {f"{n} is sparse": torch.tensor(True) for n, t in seen.items() if _is_sparse(t)}
    return {name: t if t is None else t.detach().to_dense().clone() for name, t in seen.items()}


def _is_sparse(tensor):
    return tensor is not None and tensor.is_sparse


def _loss(output):
    """Weighs each element differently, so that a gradient in the wrong place shows."""
    weights = torch.arange(1, output.numel() + 1).cos().view(output.shape)
    return (output * weights).sum()


def _agree(got, want, tolerance):
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return got is want
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not got.is_floating_point() or got.numel() == 0:
        return torch.equal(got, want)
    scale = max(1.0, want.nan_to_num(0, 0, 0).abs().max().item())
    return torch.allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)


@dataclasses.dataclass
class Difference:
    name: str
    step: int
    values: dict  # Refold's, and that of each reference that got as far as this step.

    def __str__(self):
        sides = (f"{who}: {value}" for who, value in self.values.items())
        return "\n".join([f"{self.name} differs in step {self.step}", *sides])

    def is_fault_of_pytorch(self, tolerance):
        """Whether PyTorch's compiler gets this gradient wrong by itself.

        It can, by computing a value again in the backward pass from a buffer written since.
        """
        eager, plain = self.values.get("eager"), self.values.get("plain")
        are_finite = all(isinstance(t, torch.Tensor) and t.isfinite().all() for t in (eager, plain))
        is_gradient = self.name.startswith("gradient")
        return is_gradient and are_finite and not _agree(plain, eager, tolerance(self.name))


def differences(got, references, tolerance):
    """Yields each thing in `got` that agrees with none of `references`.

    Each thing may agree with another reference: a compiler gives zeros for some of eager's absent
    gradients, for one, and either is right. `tolerance(name)` is relative to the largest element.
    """
    for step, seen in enumerate(got.steps):
        wanted = {who: r.steps[step] for who, r in references.items() if step < len(r.steps)}
        for name in dict.fromkeys(name for record in (seen, *wanted.values()) for name in record):
            value = seen.get(name, "absent")
            options = {who: record.get(name, "absent") for who, record in wanted.items()}
            if not any(_agree(value, want, tolerance(name)) for want in options.values()):
                yield Difference(name, step, {"refold": value, **options})
