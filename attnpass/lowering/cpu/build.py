"""Builds csrc/ on first use, and keeps the library in the user's cache."""

import atexit
import errno
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock

from attnpass import compat
from attnpass.errors import AttnpassWarning, Declined
from attnpass.lowering.cache import cache_folder

SOURCES = Path(__file__).with_name("csrc")
# torch's own choice, so ATEN_CPU_CAPABILITY narrows ours too. Other processors get 128-bit vectors.
_VECTOR_FLAGS = {
    "AVX2": ["-mavx2", "-mfma", "-mf16c"],
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c", "-mprefer-vector-width=512"],
}
_ROOM_TO_BUILD = 16 << 20  # bytes; a build that fails with less is put down to the disk
_loading = threading.Lock()


def _processor_flags() -> list[str]:
    vectors, has = torch.backends.cpu.get_cpu_capability(), compat.cpu_capabilities()
    flags = _VECTOR_FLAGS.get(vectors, [])
    # bfloat16 dot products
    if vectors == "AVX512" and has.get("avx512_bf16"):
        return [*flags, "-mavx512bf16"]
    if has.get("bf16") and sys.platform == "linux":
        return [*flags, "-march=armv8.2-a+bf16"]
    return flags


def compiler_flags() -> list[str]:
    return [
        *("-std=c++20", "-O3", "-shared", "-fPIC", "-fvisibility=hidden"),
        *("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(compat.uses_cxx11_abi())}",
        *_processor_flags(),
        *os.environ.get("ATTNPASS_CXXFLAGS", "").split(),
    ]


def _name(flags: Sequence[str]) -> str:
    identity = hashlib.sha256(repr((flags, torch.__version__, torch.version.git_version, platform.machine())).encode())
    identity.update(repr((sys.platform, platform.libc_ver())).encode())
    for source in sorted(SOURCES.iterdir()):
        identity.update(source.read_bytes())
    return f"cpu_flash_{identity.hexdigest()[:20]}.so"


def built_library(flags: Sequence[str]) -> Path:
    """The library for these flags, compiled if no process has done so yet."""
    name = _name(flags)
    try:
        return _cached(cache_folder() / name, flags)
    except OSError as error:
        folder = Path(tempfile.mkdtemp(prefix="attnpass-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        library = _compile(flags, folder / name)
        problem = f"The folder {cache_folder()} cannot be written ({error}), so each process builds the kernel anew."
        warnings.warn(problem, AttnpassWarning, stacklevel=2)
        return library


def _cached(library: Path, flags: Sequence[str]) -> Path:
    if _is_intact(library):
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not _is_intact(library):
            library.unlink(missing_ok=True)  # makes room, and leaves a process that has it mapped unharmed
            # Renamed into place, so that no process ever loads half a file.
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                built = _compile(flags, Path(folder) / library.name)
                library.with_suffix(".sha256").write_bytes(_checksum(built))
                built.replace(library)
    return library


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_intact(library: Path) -> bool:
    """Loading a damaged library would kill the process."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library)
    except OSError:
        return False


def _compile(flags: Sequence[str], output: Path) -> Path:
    root = Path(torch.__file__).parent
    libraries = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    command = [*compat.cpp_compiler(), *flags, "-isystem", str(root / "include"), str(SOURCES / "ops.cpp"), *libraries]
    run = subprocess.run([*command, "-o", str(output)], capture_output=True, text=True, errors="replace", check=False)
    if run.returncode and shutil.disk_usage(output.parent).free < _ROOM_TO_BUILD:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(output.parent))
    if run.returncode:
        errors = [line for line in run.stderr.splitlines() if "error" in line] or [run.stderr.strip()]
        raise RuntimeError(f"{command[0]} exited with status {run.returncode}: {errors[0]}")
    return output


def fill_cache() -> Path:
    """Unlike a first use, this fails if the cache cannot be written."""
    return _cached(cache_folder() / _name(compiler_flags()), compiler_flags())


@functools.cache
def _problem() -> str | None:
    if sys.platform == "win32":
        return "The native CPU kernel needs GCC or Clang, and is not built on Windows."
    try:
        torch.ops.load_library(str(built_library(compiler_flags())))
    except (OSError, RuntimeError) as error:
        problem = f"The native CPU kernel could not be built or loaded ({error})."
        warnings.warn(f"{problem} attnpass uses its portable kernel instead.", AttnpassWarning, stacklevel=2)
        return problem
    return None


def load() -> None:
    """Make the operators callable, or raise Declined. A failure is warned of once."""
    with _loading:
        problem = _problem()
    if problem:
        raise Declined(problem)
