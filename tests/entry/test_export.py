"""Programs that outlive the process that made them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass.__main__ import main
from attnpass.lowering.cpu import build
from attnpass.lowering.planned import FORMAT_SHIFT
from tests.harness import assert_same, check, padding, qkv

SIZES = {0: Dim("batch", max=64), 1: Dim("tokens", min=2)}


class Encoder(torch.nn.Module):
    def __init__(self, pools=False):
        super().__init__()
        self.project, self.pools = torch.nn.Linear(16, 48), pools

    def forward(self, x, real):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        out = sdpa(q, k, v, real[:, None, None])
        return out[:, :, 0] if self.pools else out


def inputs(*lengths, total=40):
    return torch.randn(len(lengths), total, 16), padding(*lengths, total=total)


def operators(program):
    return {node.target.name() for node in program.graph.nodes if getattr(node.target, "namespace", "") == "attnpass"}


def in_a_new_process(script, *arguments, **environment):
    command = [sys.executable, "-c", f"import sys, torch, attnpass\n{script}", *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | environment, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("pools", [False, True])
@pytest.mark.parametrize("decomposed", [False, True])
def test_a_rewritten_program_equals_the_model(decomposed, pools, tmp_path):
    model = Encoder(pools)
    program = torch.export.export(model, inputs(40, 9), dynamic_shapes=(SIZES, SIZES))
    program = program.run_decompositions() if decomposed else program
    before = str(program.graph)
    torch.export.save(attnpass.rewrite(program, strict=True), tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2")
    assert "attnpass::attend_differentiable" in operators(loaded)
    assert ("attnpass::list_rows" in operators(loaded)) == pools
    assert str(program.graph) == before
    given, rewritten = inputs(3, 0, 77, total=77), loaded.module()
    results = [f(*given) for f in (rewritten, model)]
    assert_same(
        *(
            (x, torch.autograd.grad(x.square().sum(), list(f.parameters())))
            for x, f in zip(results, (rewritten, model), strict=True)
        )
    )


def test_a_program_for_inference_refuses_a_gradient():
    with torch.no_grad():
        program = attnpass.rewrite(torch.export.export(Encoder(), inputs(40, 9)))
    with pytest.raises(RuntimeError, match="not implemented"):
        program.module()(*inputs(40, 9)).sum().backward()


@torch.no_grad()
def test_a_new_process_runs_a_saved_program_a_package_and_a_compiled_function(tmp_path):
    model, given = Encoder(pools=True), inputs(40, 9)
    program = attnpass.rewrite(torch.export.export(model, given))
    torch.export.save(program, tmp_path / "program.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "package.pt2"))
    heads = *qkv(40), given[1]
    function = torch.compile(padded, backend="attnpass", fullgraph=True).aot_compile((heads, {}))
    function.save_compiled_function(str(tmp_path / "function.pt"))
    torch.save((given, model(*given), heads, padded(*heads)), tmp_path / "values.pt")
    script = f"""
import os
from tests.entry import test_export
torch.set_num_threads({torch.get_num_threads()})  # on which Dynamo guards
os.chdir(sys.argv[1]), torch.set_grad_enabled(False)
given, want, heads, attended = torch.load("values.pt")
torch.testing.assert_close(torch._inductor.aoti_load_package("package.pt2")(*given), want)
torch.testing.assert_close(torch.export.load("program.pt2").module()(*given), want)
function = torch.compiler.load_compiled_function(open("function.pt", "rb"), f_globals=vars(test_export))
torch.testing.assert_close(function(*heads), attended)
"""
    in_a_new_process(script, tmp_path)


def padded(q, k, v, real):
    return sdpa(q, k, v, real[:, None, None])


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
@torch.no_grad()
def test_an_unknown_format_is_refused(kernel):
    program = attnpass.rewrite(torch.export.export(Encoder(), inputs(40, 9)), kernels=[kernel])
    (call,) = (node for node in program.graph.nodes if "attend" in str(node.target))
    position = next(i for i, x in enumerate(call.target._schema.arguments) if x.name == "flags")
    call.update_arg(position, call.args[position] | 6 << FORMAT_SHIFT)
    with pytest.raises(RuntimeError, match="have format 7, and this release reads format 1"):
        program.module()(*inputs(40, 9))


def test_the_schemas_of_format_1():
    """Saved programs hold these. A change needs a new format, and must still run the old one."""
    names = ["plan", "plan_reusable", "attend", "attend_differentiable", "attend_sliced", "list_rows", "take_rows"]
    schemas = (getattr(torch.ops.attnpass, name).default._schema for name in names)
    lines = (f"{x.name.removeprefix('attnpass::')}: {' '.join(a.name for a in x.arguments)}" for x in schemas)
    assert_expected_inline(
        "\n".join(lines),
        """\
plan: program operands bias bias_by_distance queries keys
plan_reusable: formula numbers sources program operands bias bias_by_distance queries keys
attend: query key value bias sinks plan seed scale softcap fill dropout flags
attend_differentiable: query key value bias sinks plan seed scale softcap fill dropout flags
attend_sliced: query key value bias sinks plan operands program scale softcap fill flags wants_statistics
list_rows: is_live
take_rows: tensor sources targets""",
    )


def test_what_is_no_exported_program_is_refused():
    with pytest.raises(attnpass.ConfigError, match="not Encoder"):
        attnpass.rewrite(Encoder())


def test_after_build_a_process_needs_no_compiler(capsys):
    assert main(["build"]) == 0
    assert Path(capsys.readouterr().out.strip()).is_file()
    script = """
import warnings
warnings.simplefilter("error", attnpass.AttnpassWarning)
x = torch.ones(1, 1, 9, 8)
with attnpass.use(strict=True):
    attnpass.scaled_dot_product_attention(x, x, x)
"""
    in_a_new_process(script, CXX="/no/compiler")


def test_windows_gets_the_portable_kernel_without_a_warning(monkeypatch):
    monkeypatch.setattr(build, "_problem", build._problem.__wrapped__)
    monkeypatch.setattr(build, "sys", type("Windows", (), {"platform": "win32"}))
    assert "Windows" in check(padded, *qkv(), padding(70, 9), expect="sliced_sdpa").site.declined[0]
