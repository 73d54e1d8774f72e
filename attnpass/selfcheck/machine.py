"""The device to check, and what a bug report needs to know about the machine."""

import contextlib
import importlib.metadata
import os
import platform

import torch

from attnpass import compat
from attnpass.compat import npu
from attnpass.errors import ConfigError

_ACCELERATORS = ("cuda", "mps", "npu")
_PACKAGES = ("attnpass", "triton", "torch-npu", "triton-ascend", "mindiesd")
_VARIABLES = ("MINDIE_SD_FA_TYPE", "ATTNPASS_CXXFLAGS", "ATEN_CPU_CAPABILITY", "CXX")


def version_of(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _is_present(kind: str) -> bool:
    if kind == "npu" and not hasattr(torch, "npu"):
        with contextlib.suppress(ImportError):
            npu.torch_npu()
    is_available = getattr(getattr(torch, kind, None), "is_available", None)
    return is_available is not None and bool(is_available())


def device_named(name: str | None) -> torch.device:
    present = [*filter(_is_present, _ACCELERATORS), "cpu"]
    name = (name or present[0]).lower()
    kind = name.partition(":")[0]
    if not _is_present(kind):
        raise ConfigError(f"torch {torch.__version__} finds no {kind} device here. It finds: {', '.join(present)}.")
    if (fault := fault_of(name)) is not None:
        raise ConfigError(f"The device {name} cannot be used: {fault}")
    return torch.device(name)


def fault_of(device: torch.device | str) -> str | None:
    """Why the device cannot compute, if it cannot."""
    try:
        torch.ones(2, device=device).sum().item()
    except Exception as error:
        return str(error).partition("\n")[0]
    return None


def select(device: torch.device) -> None:
    if device.index and hasattr(module := getattr(torch, device.type), "set_device"):
        module.set_device(device)


def half_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit type that models on this device mostly use."""
    older_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if device.type == "mps" or older_gpu else torch.bfloat16


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)}, capability {major}.{minor}, {toolkit}"
    if device.type == "mps":
        return torch.backends.mps.get_name()
    if device.type == "cpu":
        name = compat.cpu_capabilities().get("cpu_name") or platform.machine()
        return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    name = getattr(getattr(torch, device.type), "get_device_name", lambda device: "unnamed")(device)
    return f"{name}, SoC version {npu.soc_version()}" if device.type == "npu" else str(name)


def described(device: torch.device, compiler: str) -> str:
    versions = [f"{name} {version}" for name in _PACKAGES if (version := version_of(name))]
    lines = [
        ", ".join([*versions, f"torch {torch.__version__}", f"Python {platform.python_version()}"]),
        platform.platform(),
        f"{device}: {_hardware(device)}",
        f"compiler: {compiler}; half: {str(half_dtype(device)).removeprefix('torch.')}",
        *(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ),
    ]
    return "\n".join(f"- {line}" for line in lines)
