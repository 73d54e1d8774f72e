"""Where a node of a Dynamo graph stands in the user's code."""

import os
import re
from pathlib import PurePath
from typing import NamedTuple

import torch
from torch.fx import Node

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class _Frame(NamedTuple):
    file: str
    line: str
    function: str


class Source(str):
    """`module.path (file:line)`.

    The line is the innermost one in the user's own files. If the attention is inside an installed library, `via` is
    the line of the library's layer, and that is also the source where no line of the user's leads there.
    """

    module: str
    file: str
    line: int
    via: str

    @classmethod
    def of(cls, node: Node) -> "Source":
        found = re.findall(r'^ *File "(.*)", line (\d+), in (.*)$', node.meta.get("stack_trace") or "", re.MULTILINE)
        frames = [_Frame(*frame) for frame in found] or [_Frame("<unknown>", "0", "")]
        frames = [frame for frame in frames if not frame.file.startswith(_TORCH_FOLDER)] or frames
        # Every model of a library reaches attention through the same few helpers, whose lines tell nothing.
        layers = [frame for frame in frames if _is_users(frame) or _method(frame) in ("forward", "__call__")]
        layer = (layers or frames)[-1]
        file, line, _ = next(filter(_is_users, reversed(frames)), layer)
        stack = list((node.meta.get("nn_module_stack") or {}).values())
        module = _module_path(stack[-1][0]) if stack else ""
        source = cls(f"{module} ({file}:{line})" if module else f"{file}:{line}")
        source.module, source.file, source.line = module, file, int(line)
        source.via = "" if layer[:2] == (file, line) else f"{layer.file}:{layer.line}"
        return source


def _is_users(frame: _Frame) -> bool:
    standard = frame.file.startswith(os.path.dirname(os.__file__) + os.sep)
    return not standard and _LIBRARY_FOLDERS.isdisjoint(PurePath(frame.file).parts)


def _method(frame: _Frame) -> str:
    """The function's own name, also where Dynamo resumed it after a graph break."""
    return re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", frame.function)


def _module_path(traced: str) -> str:
    """`L['self']._modules['layers'][0].attn` becomes `layers.0.attn`."""
    tokens = re.findall(r"""(?:\[|, )'(.*?)'[\])](?=[.\[,]|$)|(?:\[|, )"(.*?)"[\])](?=[.\[,]|$)|([^.\[\],]+)""", traced)
    parts = [single or double or re.sub(r"^(getattr\()+", "", bare) for single, double, bare in tokens]
    parts = [part for part in parts if part not in ("_modules", "__dict__", "__wrapped__")]
    parts = parts[1:] if parts[:1] in (["L"], ["G"]) else parts
    # A decorator on `forward` gets the module as the first of its `args`.
    return ".".join(
        parts[2:] if parts[:2] == ["args", "0"] else parts[1:] if parts[:1] in (["self"], ["fn"]) else parts
    )
