"""The Ascend packages, which are imported only here and only when needed: without CANN, torch_npu cannot load."""

import functools
import importlib
import importlib.metadata
import importlib.util
from types import ModuleType


@functools.cache
def torch_npu() -> ModuleType:
    try:
        return importlib.import_module("torch_npu")
    except ImportError as error:
        raise ImportError(
            "The npu target needs Ascend's CANN toolkit and the torch-npu release that matches your torch: "
            f"pip install 'attnpass[npu]'. attnpass.explain(model, target='npu') needs neither. ({error})"
        ) from error


def soc_version() -> int:
    return int(torch_npu().npu.get_soc_version())


def has_triton_ascend() -> bool:
    return any(importlib.metadata.distributions(name="triton-ascend"))


def has_mindiesd() -> bool:
    return importlib.util.find_spec("mindiesd") is not None


def mindiesd() -> ModuleType:
    return importlib.import_module("mindiesd")
