"""The kernel on processors that this machine may not have, and the choice of kernel on them."""

import platform
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnpass import compat
from attnpass.lowering.cpu import build, flash, matrix_unit, ops
from attnpass.lowering.planned import Flag
from tests.harness import Compiled, assert_same, check, padding, qkv
from tests.lowering.cpu.test_properties import assert_near, random_case

ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]  # in the order of Dtype in strided.h
INCLUDES = [f"-I{build.SOURCES}", "-isystem", str(Path(torch.__file__).with_name("include"))]
DRIVER = str(Path(__file__).with_name("driver.cpp"))


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    build.load()
    monkeypatch.setenv("ATTNPASS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(matrix_unit.cache, "seconds", lambda call, _: 1.0)
    monkeypatch.setattr(matrix_unit, "wins", matrix_unit.wins.__wrapped__)

    def pretend(vectors="DEFAULT", **capabilities):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
        return [flag for flag in build.compiler_flags() if flag != "-shared"]

    return pretend


class Job:
    """The input of driver.cpp."""

    def __init__(self):
        self.memory, self.words = bytearray(), []

    def add(self, tensor):
        """Returns where the tensor starts."""
        if tensor is None:
            self.words += [-1, 0, 0, 0, 0, 0]
            return None
        self.memory += bytes(-len(self.memory) % 64)
        start = len(self.memory) + tensor.storage_offset() * tensor.itemsize
        self.memory += torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().tobytes()
        strides = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        kind = DTYPES.index(tensor.dtype) if tensor.is_floating_point() else 0
        self.words += [start, kind, *(*strides, 0, 0, 0)[:4]]
        return start

    def add_case(self, case, q, k, v, bias, sinks, grad_out):
        """Returns a start and a tensor of the same form for the output and each gradient."""
        self.words += [*q.shape[:2], k.size(1), q.size(2), *k.shape[2:], v.size(3), case.scale, case.softcap, case.fill]
        self.words += [case.flags & x for x in (Flag.HIDDEN_ADDS_SCORE, Flag.HIDDEN_ADDS_BIAS, Flag.BFLOAT16_SCORES)]
        for tensor in (q, k, v, bias, sinks, grad_out, case._plan(ops.plan, q, k, bias)):
            self.add(tensor)
        results = [q.new_zeros(grad_out.shape), q.new_zeros(q.shape), torch.zeros(k.shape), torch.zeros(v.shape)]
        return [(self.add(x), x) for x in (*results, *[torch.zeros(q.shape[:3])] * 3)][:4]


def assert_driver_equals_brute_force(command, file):
    job, expected = Job(), []
    for seed in range(60):
        case, tensors = random_case(seed, paired=seed % 3 == 0)
        if not case.flags & Flag.BIAS_BY_DISTANCE:
            out = case.reference(*tensors)[0]
            grad_out = torch.randn(out.shape).to(tensors[0].dtype)
            want = out, *torch.autograd.grad(out, tensors[:3], grad_out.double())
            expected.append((job.add_case(case, *tensors, grad_out), want, case, tensors, seed))
    file.write_bytes(job.memory)
    subprocess.run([*command, file], input=" ".join(map(str, [len(expected), *job.words])), text=True, check=True)
    memory = bytearray(file.read_bytes())
    for places, *rest in expected:
        got = [torch.frombuffer(memory, dtype=x.dtype, count=x.numel(), offset=at).view(x.shape) for at, x in places]
        assert_near(got, *rest)


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)), reason="needs g++-aarch64-linux-gnu and qemu-user"
)
@pytest.mark.parametrize(("bf16", "processor"), [(False, "cortex-a72"), (True, "max")])
def test_neon_under_qemu(pretend, tmp_path, bf16, processor):
    program = tmp_path / "driver"
    subprocess.run([ARM_COMPILER, *pretend(bf16=bf16), *INCLUDES, "-static", DRIVER, "-o", program], check=True)
    code = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", program], text=True)
    assert ("bfdot" in code) == bf16
    assert_driver_equals_brute_force([ARM_EMULATOR, "-cpu", processor, program], tmp_path / "tensors")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_avx512_with_dot_products_compiles(pretend):
    flags = pretend("AVX512", avx512_bf16=True)
    code = subprocess.check_output([*compat.cpp_compiler(), *flags, *INCLUDES, "-O1", "-S", DRIVER, "-o-"], text=True)
    assert "vdpbf16ps" in code


def assert_kernel(kernel, dtype, **options):
    mask = padding(60, 20)[:, None, None]
    check(lambda *x: sdpa(*x), *qkv(dtype=dtype), mask, expect=kernel, compiler="eager", **options)


@pytest.mark.parametrize(("unit", "dtype"), [("amx_bf16", torch.bfloat16), ("amx_fp16", torch.float16)])
def test_torch_keeps_the_dtypes_that_amx_speeds_up(pretend, unit, dtype):
    pretend(**{unit: True})
    assert_kernel("sliced_sdpa", dtype)
    assert_kernel("cpu_flash", dtype, kernels=["cpu_flash"])
    assert_kernel("cpu_flash", torch.float32)


def test_under_dynamic_shapes_each_call_gets_the_kernel_that_wins(pretend):
    pretend(amx_fp16=True)
    compiled = Compiled(lambda *x: sdpa(*x), dynamic=True, compiler="eager")
    for queries, keys in ((70, 90), (3, 90), (75, 33), (80, 99), (2, 50)):
        inputs = *qkv(queries, keys, batch=5, dtype=torch.float16), padding(*range(9, 14), total=keys)[:, None, None]
        assert_same(compiled(*inputs), sdpa(*inputs))
    assert [site.kernel for site in compiled.sites] == ["sliced_sdpa", "cpu_flash", "cpu_flash"]


def test_torch_keeps_float32_on_apple_silicon(pretend, monkeypatch):
    pretend()
    monkeypatch.setattr(flash, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(flash, "platform", SimpleNamespace(machine=lambda: "arm64"))
    assert_kernel("sliced_sdpa", torch.float32)
    assert_kernel("cpu_flash", torch.bfloat16)


@pytest.mark.parametrize(("our_seconds", "kernel"), [(1.0, "cpu_flash"), (3.0, "sliced_sdpa")])
def test_the_matrix_unit_is_used_where_a_timing_says_that_it_wins(pretend, monkeypatch, tmp_path, our_seconds, kernel):
    def attend(q, k, v, keep):
        return sdpa(q, k, v, keep[:, None, None])

    pretend(amx_bf16=True)
    monkeypatch.setattr(matrix_unit.cache, "seconds", lambda call, _: our_seconds if call.__name__ == "ours" else 2.0)
    compiled = check(attend, *qkv(dtype=torch.bfloat16, requires_grad=True), padding(70, 31), expect=kernel)
    calls = [node for node in compiled.nodes() if node.target is ops.attend_differentiable]
    assert [bool(call.args[-1] & Flag.MATRIX_UNIT) for call in calls] == [True] * (kernel == "cpu_flash")
    assert len(list(tmp_path.glob("matrix_unit_*.json"))) == 1


@pytest.mark.parametrize(("keys", "is_wide"), [(flash.FEW_KEYS, False), (flash.FEW_KEYS + 1, True)])
def test_training_keeps_a_wide_output_only_where_backward_reads_it(pretend, keys, is_wide):
    pretend()
    inputs = qkv(70, keys, value_size=8, dtype=torch.float16, requires_grad=True)
    compiled = check(lambda *x: sdpa(*x), *inputs, expect="cpu_flash")
    [call] = [node for node in compiled.nodes() if node.target is ops.attend_differentiable]
    assert bool(call.args[-1] & Flag.WIDE_OUTPUT) == is_wide
