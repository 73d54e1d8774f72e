"""Makes Inductor before torch 2.13 use the hint for a number of packed tokens, as later releases do.

Otherwise it takes such a tensor to be empty, sees nothing to gain by fusing, and runs a layer norm as three kernels.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from attnpass.compat.names import private
from attnpass.errors import Declined


@functools.cache
def heed_size_hints(is_ours: Callable[[], bool]) -> None:
    """`is_ours` tells whether the graph that Inductor is compiling comes from attnpass."""
    with contextlib.suppress(Declined):
        lowering = private("torch._inductor.graph.GraphLowering")
        plain = private("torch._inductor.graph.GraphLowering.get_dep_size_hint")

        def hinted(self: Any, dependency: Any, count_bytes: bool = True) -> Any:
            size = plain(self, dependency, count_bytes)
            with contextlib.suppress(KeyError, TypeError):
                if not size and is_ours() and dependency.has_unbacked_symbols():
                    return dependency.numbytes_hint() if count_bytes else dependency.numel_hint()
            return size

        lowering.get_dep_size_hint = hinted
