import io
import os
import subprocess
import sys
from pathlib import Path

import models
import pytest
import torch
from conftest import observe

import refold

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "examples/demo.pt2"


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )


def test_a_path_needs_no_pytorch():
    done = python(
        "-c", f"import refold, sys; refold.analyze('{DEMO}'); print('torch' in sys.modules)"
    )
    assert done.stdout == "False\n"


def test_the_report(tmp_path):
    report = refold.analyze(DEMO)
    assert [body.calls for body in report.bodies] == [6]
    assert (report.mismatches[0].left.value, report.mismatches[0].right.value) == ("0.5", "0.25")
    assert f"{report.nodes} nodes, {report.nodes_left} left" in str(report)
    assert "layers.3 differs" in report._repr_html_()
    report.save_html(tmp_path / "page.html")
    assert "layers.3 differs" in (tmp_path / "page.html").read_text()


def test_errors_have_the_message_of_the_command(tmp_path):
    with pytest.raises(refold.IoError) as missing:
        refold.analyze(tmp_path / "missing.pt2")
    done = python("-m", "refold", "analyze", str(tmp_path / "missing.pt2"))
    assert (done.returncode, done.stderr) == (2, f"refold: {missing.value}\n")
    with pytest.raises(ValueError, match="hierarchical_compile"):
        refold.set_logs("no_such_channel")
    with pytest.raises(TypeError, match="torch.export.export"):
        refold.analyze(torch.nn.Linear(2, 2))


def test_channels_go_to_logging(channel):
    refold.analyze(DEMO)
    assert {record.name for record in channel.records} == {"refold.hierarchical_compile"}
    channel.clear()
    refold.set_logs(hierarchical_compile=False)
    refold.analyze(DEMO)
    assert not channel.records


def test_torch_logs_turns_the_channel_on():
    done = python(
        "-c", f"import refold; refold.analyze('{DEMO}')", TORCH_LOGS="+hierarchical_compile"
    )
    assert "installed body" in done.stderr


def test_an_untested_pytorch_is_named_once(monkeypatch, recwarn):
    from refold._torch.versions import warn_if_untested

    program = torch.export.load(DEMO)
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    warn_if_untested.cache_clear()
    refold.analyze(program)
    refold.analyze(program)
    assert sum("this is 3.0.0" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_folded_program_runs_and_saves(is_dynamic):
    model, inputs = models.llama()
    shapes = (({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},),) if is_dynamic else None
    program = torch.export.export(model, inputs, dynamic_shapes=shapes)
    before = str(program)
    assert max(body.calls for body in refold.analyze(program).bodies) == 4
    folded = refold.fold(program)
    assert str(program) == before
    assert "invoke_subgraph" in str(folded)
    assert all(folded.state_dict[key] is value for key, value in program.state_dict.items())
    saved = io.BytesIO()
    torch.export.save(folded, saved)
    for variant in (folded, folded.run_decompositions(), torch.export.load(saved)):
        with torch.no_grad():
            torch.testing.assert_close(variant.module()(*inputs), model(*inputs))


def test_a_loaded_program_keeps_its_writes_in_the_caller():
    model, x = models.Stack(lambda b, h, x, i: h + x[:2].mul_(0.5).sum()).eval(), torch.randn(5, 8)
    saved = io.BytesIO()
    torch.export.save(torch.export.export(model, (x.clone(),)), saved)
    program = torch.export.load(saved)
    assert "writes_input" in [refusal.reason for refusal in refold.analyze(program).refusals]
    folded = refold.fold(program).module()
    torch.testing.assert_close(
        observe(folded, model, (x,), False), observe(model, model, (x,), False)
    )


def test_a_folded_module_has_the_same_gradients():
    model, inputs = models.bert()
    module = torch.export.export(model.train(), inputs).module()
    code = module.code
    folded = refold.fold(module)
    assert module.code == code
    assert "invoke_subgraph" in folded.code
    want = observe(module, module, inputs, True)
    module.zero_grad()
    torch.testing.assert_close(observe(folded, module, inputs, True), want, rtol=1e-4, atol=1e-4)


def fold_file(program, folder):
    torch.export.save(program, folder / "in.pt2")
    done = python("-m", "refold", "fold", str(folder / "in.pt2"), "-o", str(folder / "out.pt2"))
    assert done.returncode == 0, done.stderr
    return torch.export.load(folder / "out.pt2")


def assert_both_folds_agree(program, x, folder):
    for folded in (refold.fold(program), fold_file(program, folder)):
        assert "invoke_subgraph" in str(folded)
        with torch.no_grad():
            torch.testing.assert_close(folded.module()(x), program.module()(x))


def test_preserved_signatures_survive(tmp_path):
    model, x = models.Stack(lambda b, h, x, i: h).eval(), torch.randn(5, 8)
    program = torch.export.export(model, (x,), preserve_module_call_signature=("blocks.1.up",))
    assert_both_folds_agree(program, x, tmp_path)


def test_effect_tokens_stay_in_the_caller(tmp_path):
    def prints(block, h, x, i):
        torch.ops.aten._print("block")
        return h

    x = torch.randn(5, 8)
    program = torch.export.export(models.Stack(prints).eval(), (x,)).run_decompositions({})
    assert "with_effects" in str(program)
    assert_both_folds_agree(program, x, tmp_path)


def test_a_conjugate_view_does_not_cross_a_boundary(tmp_path):
    class Shared(models.Stack):
        def forward(self, x):
            x = torch.fft.fft(x)
            mirrored = x.conj()
            for _ in self.blocks:
                x = (x * mirrored).sin().mul(0.1).cos().neg().tanh()
            return x

    x = torch.randn(5, 8) / 8
    assert_both_folds_agree(torch.export.export(Shared(None), (x,)), x, tmp_path)


def test_two_sizes_that_depend_on_data_stay_apart():
    class Filtered(torch.nn.Module):
        def forward(self, x):
            return x[x[:, 0] > 0].sum() + x[x[:, 1] > 0].sum()

    report = refold.analyze(torch.export.export(Filtered(), (torch.randn(4, 8),)))
    assert report.nodes_left == report.nodes > 0


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        model, inputs = models.llama(32)
    folded = refold.fold(torch.export.export(model, inputs))
    assert sum("invoke_subgraph" in str(node.target) for node in folded.graph.nodes) == 32


def test_a_module_without_examples_is_left_unfolded():
    report = refold.analyze(
        torch.fx.symbolic_trace(
            lambda x: x.sin().cos().abs().neg().sin().cos().abs().neg().sin().cos().abs().neg()
        )
    )
    assert not report.bodies
    assert "no example" in report.refusals[0].summary
