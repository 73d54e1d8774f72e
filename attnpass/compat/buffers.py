"""Makes Inductor reuse the CPU buffers of packed tokens from layer to layer.

It reuses no buffer that would raise its estimate of the peak, and the padded copies around attention tip that estimate.
Each layer then faults its largest buffer in anew, which can cost a tenth of the model's time.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from attnpass.compat.names import private
from attnpass.errors import Declined

_LINE = "torch._inductor.codegen.wrapper.AllocateLine"


@functools.cache
def reuse_packed_buffers(is_ours: Callable[[], bool]) -> None:
    """`is_ours` tells whether the graph that Inductor is compiling comes from attnpass."""
    with contextlib.suppress(Declined):
        plain = private(f"{_LINE}.should_reuse_buffer")
        sizes_from_data = private("torch.fx.experimental.symbolic_shapes.free_unbacked_symbols")

        def reuses(line: Any, *arguments: Any) -> Any:
            is_packed = is_ours() and line.node.get_device().type == "cpu" and sizes_from_data(line.node.get_size())
            return bool(is_packed) or plain(line, *arguments)

        private(_LINE).should_reuse_buffer = reuses
