import multiprocessing
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass import lowering
from attnpass.__main__ import main
from attnpass.passes import PASSES
from attnpass.selfcheck import cells, workers
from attnpass.selfcheck.cases import CASES
from attnpass.selfcheck.cells import Verdict
from tests.support.extensions import _unregistered  # noqa: F401

CPU = torch.device("cpu")
FAULTY = str(Path(__file__).parents[1] / "support" / "faulty_kernels.py")


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_passes_lists_every_pass_and_kernel_with_its_help(capsys):
    assert main(["passes", "--import", FAULTY]) == 0
    text = " ".join(capsys.readouterr().out.split())
    kernels = [kernel for name in lowering.TARGETS for kernel in lowering.target_named(name).kernels]
    assert all(f"{kernel.name} {kernel.help}".strip() in text for kernel in kernels)
    assert all(f"{x.name} {'default' if x.exact else 'if listed'} {x.help}" in text for x in PASSES.values())
    assert "dies Ends its process" in text


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"attnpass {version('attnpass')}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "gpu"], "finds no gpu device here. It finds: .*cpu"),
        (["--device", "cpu:first"], "cpu:first cannot be used"),
        (["--device", "cpu", "--kernel", "cpu_flush"], "Did you mean 'cpu_flash'"),
        (["--case", "nothing"], "No case has 'nothing'.*bias order"),
        (["--compiler", "inducter"], "Did you mean 'inductor'"),
        (["--import", "absent.py"], "Cannot import absent.py"),
        (["--import", "./kernels"], "Cannot import ./kernels"),
        (["--timeout", "inf"], "timeout must be .* not inf"),
        (["--timeout", "0"], "timeout must be .* not 0"),
    ],
)
def test_a_bad_argument_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["selfcheck", *arguments])
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("code", ["def broken(:", "1 / 0", "raise SystemExit(0)"])
def test_an_import_that_fails_is_not_a_verdict(code, tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(f"\n{code}\n")
    with pytest.raises(SystemExit, match="2"):
        main(["selfcheck", "--import", str(file)])
    assert re.search(r"Cannot import .*mine.py(:|, line )2", capsys.readouterr().err)


def test_selfcheck_tells_right_from_wrong_and_outlives_a_dead_process(capsys):
    kernels = [f"--kernel={name}" for name in ("dies", "raises", "scales_its_bias", "unmasked", "cpu_flash")]
    assert main(["selfcheck", "--device=cpu", "--compiler=eager", "--case=bias", "--import", FAULTY, *kernels]) == 1
    out, progress = capsys.readouterr()
    (row,) = re.findall(r"\| bias order .*", out)
    assert re.fullmatch(
        r"bias order crashed \[1] crashed \[2] WRONG \S+ \[3] declined \[4] ok", " ".join(re.findall(r"[^| ]+", row))
    )
    for part in (torch.__version__, "status 11", "RuntimeError: out of order", "unmasked declined every case"):
        assert part in out
    assert "[5/5] bias order: cpu_flash ok" in progress


def test_a_cell_that_hangs_is_ended():
    ours, _theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(60,))
    process.start()
    outcome, still_serving = workers._next(process, ours, 0.01)
    process.join(10)
    assert (outcome.verdict, still_serving, process.is_alive()) == (Verdict.CRASHED, False, False)


@pytest.mark.slow
def test_a_process_that_cannot_start_is_not_started_for_each_cell(capfd):
    wanted = [(case, "sdpa") for case in CASES]
    results = dict(workers.outcomes(workers.Job("cpu", None, ("absent.py",), 60), wanted))
    assert all("could not start" in results[cell].reason for cell in wanted)
    assert capfd.readouterr().err.count("Cannot import absent.py") == 1


def steep_gradient(q, k, v, scale, mask):
    return sdpa(q, 1.01 * k - 0.01 * k.detach(), v, mask, scale=scale)


def first_512_keys(q, k, v, scale, mask):
    return sdpa(q, k[:, :, :512], v[:, :, :512], mask[..., :512], scale=scale)


def one_nan(q, k, v, scale, mask):
    return sdpa(q, k, v, mask, scale=scale) / torch.arange(q.size(2)).clamp_max(1)[:, None] * 0


@pytest.mark.parametrize(
    ("kernel", "case", "reason"),
    [
        (steep_gradient, "gradients, empty rows", "gradient of K"),
        (first_512_keys, "length 600, window", "in the output"),
        (one_nan, "half, unequal lengths", "NaN"),
    ],
)
def test_a_subtle_fault_is_wrong(kernel, case, reason):
    attnpass.register_kernel(kernel)
    outcome = cells.run(case, kernel.__name__, CPU, "eager")
    assert outcome.verdict == Verdict.WRONG
    assert reason in outcome.reason


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.keys < 1000])
def test_each_case_passes_on_the_native_kernel_whatever_the_users_settings(case, monkeypatch):
    monkeypatch.setenv("ATTNPASS_CONFIG", "absent.toml")
    assert cells.run(case, "cpu_flash", CPU, "eager") == cells.Outcome(Verdict.OK)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["--device=cpu"], ["--device=npu", "--import=tests.lowering.npu.on_device.conftest"]]
)
def test_the_whole_selfcheck(arguments):
    command = [sys.executable, "-m", "attnpass", "selfcheck", *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "0 WRONG, 0 crashed" in result.stdout
