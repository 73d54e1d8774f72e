"""Building and caching the native library, and the same tests on its other vector widths."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from attnpass import compat
from attnpass.lowering.cpu import build

KERNEL_TESTS = [
    str(Path(__file__).with_name(name)) for name in ("test_properties.py", "test_precision.py", "test_native_checks.py")
]


def python(*arguments, **environment):
    run = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    return run


def kernel_tests(**environment):
    selection = "not sliced and not schemas"
    return python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, *KERNEL_TESTS, **environment).stdout


def test_processes_that_start_together_build_once(tmp_path):
    log, compiler = tmp_path / "log", tmp_path / "counting-c++"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec {shlex.join(compat.cpp_compiler())} "$@"\n')
    compiler.chmod(0o755)
    environment = {"CXX": str(compiler), "ATTNPASS_CACHE_DIR": str(tmp_path / "new cache"), "ATTNPASS_CXXFLAGS": "-O0"}
    script = (
        "from attnpass.lowering.cpu import build, ops; build.load(); print(ops.plan([], [], None, False, 1, 1).numel())"
    )
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda _: python("-c", script, **environment).stdout, range(3)))
    assert outputs == ["19\n"] * 3
    assert log.read_text().count("ops.cpp") == 1


def test_a_failed_build_warns_once_and_uses_the_portable_kernel(tmp_path):
    script = """
import warnings
from torch.nn.functional import scaled_dot_product_attention as sdpa
from tests.harness import check, padding, qkv
warnings.simplefilter("always")
for length in (30, 40):
    mask = padding(9, 20, total=length)[:, None, None]
    site = check(lambda *x: sdpa(*x), *qkv(length), mask, expect="sliced_sdpa").site
    print(site.kernel, site.declined)
"""
    run = python("-c", script, ATTNPASS_CACHE_DIR=str(tmp_path), ATTNPASS_CXXFLAGS="--no-such-flag")
    assert run.stdout.count("sliced_sdpa ['cpu_flash: The native CPU kernel could not be built") == 2
    assert run.stderr.count("AttnpassWarning: ") == 1
    assert "--no-such-flag" in run.stderr


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="AVX2 is already the default, or absent"
)
def test_avx2_on_an_avx512_processor():
    assert " passed" in kernel_tests(ATEN_CPU_CAPABILITY="avx2")


@pytest.mark.parametrize("flags", ["-DATTNPASS_LANES=4", "-DATTNPASS_LANES=16 -DATTNPASS_EMULATE_PAIRS"])
def test_the_vector_widths_of_other_processors(flags):
    """The compiler splits a vector that is too wide, so this checks their tiling but not their instructions."""
    assert " passed" in kernel_tests(ATTNPASS_CXXFLAGS=f"{flags} -O1 -Wno-psabi")


@pytest.mark.slow
def test_under_address_sanitizer():
    libraries = [
        subprocess.check_output([*compat.cpp_compiler(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    flags = "-fsanitize=address -g -O1 -DATTNPASS_EMULATE_PAIRS"
    build.built_library([*build.compiler_flags(), *flags.split()])
    assert " passed" in kernel_tests(
        ATTNPASS_CXXFLAGS=flags, LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS="detect_leaks=0"
    )
