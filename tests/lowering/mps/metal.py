"""Runs Metal shaders: on the GPU of a Mac, and elsewhere as C++ on CPU tensors.

On the host everything up to the shader's source is torch's own. Apple's compiler and GPU are not tested there.
"""

import contextlib
import ctypes
import functools
import importlib
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch._inductor.lowering  # registers the flex lowering
from torch._inductor.runtime import runtime_utils

from attnpass import compat

DEVICE = "mps" if torch.backends.mps.is_available() else "cpu"
_COMPILE_ON_DEVICE = runtime_utils.compile_mps_shader
_DRIVER = """
static void run_lane() {{ {name}({buffers}, host::group, host::lane); host::finished = true; }}
extern "C" void run(void** buffers, uint across, uint down, uint deep) {{
  host::buffers = buffers;
  for (uint z = 0; z < deep; z++) for (uint y = 0; y < down; y++) for (uint x = 0; x < across; x++) {{
    host::group = {{x, y, z}};
    host::run_group(run_lane);
  }}
}}
"""


class _HostShader:
    """Takes one kernel, whose last two parameters are its threadgroup's position and its thread's index."""

    def __init__(self, source):
        name = re.search(r"kernel void (\w+)", source)[1]
        buffers = ", ".join(f"host::Buffer{{{i}}}" for i in range(source.count("[[buffer(")))
        source = re.sub(r"#include .*|\[\[\w+(\(\d+\))?\]\]|\b(device|kernel) ", "", source)
        source = re.sub(r"\bthreadgroup ", "static ", re.sub(r"\bconstant ", "const ", source))
        flags = ["-xc++", "-std=c++17", "-shared", "-fPIC", "-w", "-fsigned-char", "-ffp-contract=off"]
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/shader.so"
            command = [*compat.cpp_compiler(), *flags, "-include", Path(__file__).with_name("metal.h")]
            source += _DRIVER.format(name=name, buffers=buffers)
            subprocess.run([*command, "-o", library, "-"], input=source, text=True, check=True)
            self._library = ctypes.CDLL(library)
        setattr(self, name, self._launch)

    def _launch(self, *tensors, threads, group_size):
        pointers = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        self._library.run(pointers, int(threads[0]) // group_size[0], threads[1], threads[2])


@functools.cache
def compile_shader(source):
    return _COMPILE_ON_DEVICE(source) if DEVICE == "mps" else _HostShader(source)


@contextlib.contextmanager
def mps_lowering():
    """Inductor lowers flex_attention as it does for MPS. Yields the list of the shaders that it goes on to build."""
    sources = []

    def recording(source):
        sources.append(source)
        return compile_shader(source)

    flex = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    lower_mps = importlib.import_module("torch._inductor.kernel.flex.flex_mps").lower_mps
    with (
        mock.patch.object(flex, "lower_cpu", lower_mps),
        mock.patch.object(runtime_utils, "compile_mps_shader", recording),
        # The caches cannot see these patches, and a module that is already loaded would not build its shader again.
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.dict(torch._inductor.codecache.PyCodeCache.modules_no_attr, clear=True),
    ):
        yield sources
