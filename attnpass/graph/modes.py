"""The global switches of torch, as a graph's own nodes set them along the way."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from attnpass import compat
from attnpass.graph.nodes import argument, is_torch_call, name_of


@dataclass(frozen=True)
class Modes:
    records_gradients: bool
    allows_flash: bool  # SDPA may pick its fused kernel
    allows_math: bool  # SDPA may fall back on plain ops, and so takes any call
    forward_ad: bool
    autocast: Mapping[str, torch.dtype | None] = field(default_factory=dict)  # by device type; None where it is off

    @classmethod
    def now(cls) -> "Modes":
        """Dynamo calls a backend in the state in which the graph starts."""
        sdpa = torch.backends.cuda  # its switches hold on every device
        return cls(torch.is_grad_enabled(), sdpa.flash_sdp_enabled(), sdpa.math_sdp_enabled(), compat.in_dual_level())

    def autocast_dtype(self, device: str) -> torch.dtype | None:
        if device in self.autocast:
            return self.autocast[device]
        on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if on else None

    @contextlib.contextmanager
    def autocasting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield


def modes_along(nodes: Sequence[Node], start: Modes) -> dict[Node, Modes]:
    """The modes in which each node runs."""
    found: dict[Node, Modes] = {}
    modes = start
    for node in nodes:
        found[node] = modes
        name = "" if is_torch_call(node) else name_of(node)
        if name == "_enter_autocast":
            device, dtype = argument(node, 0, "device_type"), argument(node, 1, "dtype")
            dtype = dtype or modes.autocast.get(device) or torch.get_autocast_dtype(device)
            enabled = argument(node, 2, "enabled", True)
            modes = replace(modes, autocast={**modes.autocast, device: dtype if enabled else None})
        elif name == "_exit_autocast":
            modes = replace(modes, autocast=found.get(argument(node, 0, "mode"), start).autocast)
        elif name in ("_set_grad_enabled", "_enter_inference_mode"):
            modes = replace(modes, records_gradients=bool(node.args[0]) == (name == "_set_grad_enabled"))
        elif name == "_exit_inference_mode":
            modes = replace(modes, records_gradients=found.get(argument(node, 0, "mode"), start).records_gradients)
        elif name == "_sdpa_kernel":
            backends = [backend.args[0] for backend in argument(node, 0, "backends")]
            modes = replace(modes, allows_flash="FLASH_ATTENTION" in backends, allows_math="MATH" in backends)
        elif name in ("_enter_dual_level", "_exit_dual_level"):
            modes = replace(modes, forward_ad=name == "_enter_dual_level")
    return found
