"""Repairs a fault in Inductor's CPU code generator, for the graphs that attnpass compiles.

To get rid of an index `i // c`, it splits a loop of n steps into n // c times c steps, whether or not c divides n.
The last elements are then never written. The positions of a chunked mask have just that form.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils._sympy.functions import FloorDiv


def _divides_unevenly(node: Any) -> bool:
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    if not isinstance(node.node, ir.ComputedBuffer):
        return False
    body = node.node.get_default_sizes_body()[1]
    quotients = (part.args for index in body.indexing_exprs.values() for part in index.find(FloorDiv))
    return any(
        step in body.var_ranges and not V.graph.sizevars.statically_known_multiple_of(body.var_ranges[step], divisor)
        for step, divisor in quotients
        if divisor.is_Integer
    )


@functools.cache
def split_only_evenly(is_ours: Callable[[], bool]) -> None:
    """`is_ours` tells whether the graph that Inductor is compiling comes from attnpass."""
    from torch._inductor.codegen.cpp import CppScheduling

    split = CppScheduling.try_loop_split

    def careful(self: Any, nodes: list[Any]) -> Any:
        return nodes if is_ours() and any(map(_divides_unevenly, nodes)) else split(self, nodes)

    CppScheduling.try_loop_split = careful  # type: ignore[method-assign]
