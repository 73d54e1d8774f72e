"""Drops a log-sum-exp that nobody reads. transformers asks for one on every device but the CPU."""

from dataclasses import replace

from torch.fx import Node

from attnpass.graph.nodes import is_torch_call, written_by
from attnpass.lowering.kernel import Kernel
from attnpass.site import Site


def _is_read(result: Node) -> bool:
    """Dynamo keeps dead code, such as the cast that transformers applies before it discards the result."""
    seen: set[Node] = set()
    waiting = list(result.users)
    while waiting:
        node = waiting.pop()
        if not is_torch_call(node) or written_by(node) or "assert" in str(node.target):
            return True
        waiting += [user for user in node.users if user not in seen]
        seen.update(node.users)
    return False


def _without_unread(site: Site) -> Site:
    log_sum_exp, row_max = (x if x is not None and _is_read(x) else None for x in (site.log2_sum_exp, site.log2_max))
    return replace(site, log2_sum_exp=log_sum_exp, log2_max=row_max)


def ignoring_unread_statistics(kernel: Kernel) -> Kernel:
    def rewrites(site: Site) -> list[str]:
        read = _without_unread(site)
        return [*(["drop_unused_lse"] if read.log2_sum_exp is not site.log2_sum_exp else []), *kernel.rewrites(read)]

    return replace(
        kernel,
        check=lambda site, requested: kernel.check(_without_unread(site), requested),
        emit=lambda site, emitter: kernel.emit(_without_unread(site), emitter),
        rewrites=rewrites,
    )
