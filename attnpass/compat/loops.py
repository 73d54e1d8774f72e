"""Repairs a fault in Inductor's CPU code generator, for the graphs that attnpass compiles.

To get rid of an index `i // c`, it splits a loop of n steps into n // c times c steps, whether or not c divides n.
The last elements are then never written. The positions of a chunked mask have just that form.
"""

import functools
from collections.abc import Callable
from typing import Any

from attnpass.compat.names import private
from attnpass.errors import Declined

_SCHEDULING = "torch._inductor.codegen.cpp.CppScheduling"
_BUFFER = "torch._inductor.ir.ComputedBuffer"
_STATE = "torch._inductor.virtualized.V"
_QUOTIENT = "torch.utils._sympy.functions.FloorDiv"
NAMES = (f"{_SCHEDULING}.try_loop_split", f"{_BUFFER}.get_default_sizes_body", _STATE, _QUOTIENT)


def obstacle() -> str:
    """Why the repair cannot be made in this torch, or nothing if it can."""
    try:
        for name in NAMES:
            private(name)
    except Declined as reason:
        return str(reason)
    return ""


def _divides_unevenly(node: Any) -> bool:
    try:
        if not isinstance(node.node, private(_BUFFER)):
            return False
        body, sizes = node.node.get_default_sizes_body()[1], private(_STATE).graph.sizevars
        quotients = (part.args for index in body.indexing_exprs.values() for part in index.find(private(_QUOTIENT)))
        return any(
            step in body.var_ranges and not sizes.statically_known_multiple_of(body.var_ranges[step], divisor)
            for step, divisor in quotients
            if divisor.is_Integer
        )
    except (AttributeError, Declined):
        return True  # a loop that is not split is always right


@functools.cache
def split_only_evenly(is_ours: Callable[[], bool]) -> None:
    """`is_ours` tells whether the graph that Inductor is compiling comes from attnpass."""
    scheduling = private(_SCHEDULING)
    split = scheduling.try_loop_split

    def careful(self: Any, nodes: list[Any]) -> Any:
        return nodes if is_ours() and any(map(_divides_unevenly, nodes)) else split(self, nodes)

    scheduling.try_loop_split = careful
