"""The operators by which a kernel runs a mask as sequences, so that its values cause no graph break."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnpass.graph import operators
from attnpass.lowering import repairs
from attnpass.lowering.backward import first_order
from attnpass.masks.emit import Emitter
from attnpass.plans.reuse import reusable
from attnpass.plans.varlen.nodes import sequence_plan
from attnpass.plans.varlen.plan import SCHEMA, Planner, Sizes, fake_plan
from attnpass.site import Site

# The order of batch, heads (N), tokens (S) and features; and the permutation from BNSD to each, and equally back.
BNSD, BSND = "BNSD", "BSND"
ORDER = {BNSD: (0, 1, 2, 3), BSND: (0, 2, 1, 3)}
_PROBLEM = "Tensor query, Tensor key, Tensor value, Tensor plan, Tensor? table, str layout, float scale"


class Varlen:
    """`planner` makes schedules that have `forward` and `backward`. Theirs is a row of zeros where there is no key."""

    def __init__(self, name: str, planner: Planner[Any, Any], statistics_size: Callable[[Tensor], int]) -> None:
        def fake_forward(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
            saved = query.new_empty(statistics_size(query) if rest[-1] else 0, dtype=torch.float32)
            return query.new_empty(query.shape), saved

        self.planner = planner
        self.plan = operators.opaque(f"{name}_plan{SCHEMA}", planner.plan, fake_plan, reads_on_host=True)
        self.reusable_plan = reusable(self.plan)
        forward = f"{name}_attend({_PROBLEM}, bool for_backward) -> (Tensor, Tensor)"
        self.attend = operators.opaque(forward, self._forward, fake_forward, reads_on_host=True)
        self.attend_backward = operators.opaque(
            f"{name}_attend_backward(Tensor grad, Tensor out, Tensor saved, {_PROBLEM}) -> Tensor[]",
            self._backward,
            lambda *arguments: [x.new_empty(x.shape) for x in arguments[3:6]],
            reads_on_host=True,
        )
        operators.set_gradient(self.attend, self._differentiate, _save)

    def emit(self, site: Site, operands: Sequence[Node], layout: str, emitter: Emitter) -> Node:
        reading = site.problem.reading
        plan, seen, table = sequence_plan(self.reusable_plan, site, emitter)
        results = emitter.call(self.attend, *operands, plan, table, layout, site.problem.scale, site.differentiable)
        out = emitter.builder.permute(emitter.call(operator.getitem, results, 0), ORDER[layout])
        return repairs.restored(out, seen if reading.may_be_empty else None, site, emitter, reading.averages, True)

    def schedule(self, query: Tensor, key: Tensor, value: Tensor, plan: Tensor, table: Any, layout: str) -> Any:
        if key.shape != value.shape:  # tracing does not always check this, and gathering would hide it
            raise RuntimeError(f"attnpass: K is {tuple(key.shape)} and V is {tuple(value.shape)}.")
        sizes = Sizes(query.size(0), *(x.size(layout.index("S")) for x in (query, key)))
        return self.planner.schedule_of(plan, table, sizes, query.device)

    def _forward(self, *problem: Any) -> Any:
        return self.schedule(*problem[:6]).forward(problem[:3], *problem[5:])

    def _backward(self, grad: Tensor, out: Tensor, saved: Tensor, *problem: Any) -> Any:
        return self.schedule(*problem[:6]).backward(grad, problem[:3], out, saved, *problem[5:])

    def _differentiate(self, ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return *first_order(self.attend_backward(grad, *saved, *ctx.layout_and_scale), [grad, *saved]), *[None] * 5


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.layout_and_scale = inputs[5:7]
    ctx.mark_non_differentiable(output[1])
