"""A plan is a mask's outline on the host. Making it is the one host sync that a mask costs."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from attnpass.plans.varlen.outline import Blocks, Outline, sent
from attnpass.plans.varlen.sequences import Group, Sequences, Window

Schedule = TypeVar("Schedule")  # the calls of one kernel that a mask needs
SCHEMA = (
    "(Tensor[] fields, Tensor? listed, int[] block_shape, Tensor? table, SymInt[] sizes, Device device)"
    " -> (Tensor, Tensor)"
)
# A plan starts with its serial number, whether the outline is the whole truth about the mask, the shape of the
# block list, and the shape of one block. The outline and the block list follow.
_SERIAL, _IS_EXACT, _LIST_SHAPE, _BLOCK_SHAPE, _HEADER = 0, 1, slice(2, 6), slice(6, 8), 8
_serials = itertools.count()


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int


def _outline_size(sizes: Sizes) -> int:
    return sizes.batch * sum(Outline.widths(sizes.queries, sizes.keys))


def _seen_shape(sizes: Sizes, table: Tensor | None, listed: Tensor | None) -> tuple[int, ...]:
    return sizes.batch, next((x.size(1) for x in (table, listed) if x is not None), 1), sizes.queries, 1


def fake_plan(
    fields: list[Tensor],
    listed: Tensor | None,
    block_shape: list[int],
    table: Tensor | None,
    shape: list[int],
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    sizes = Sizes(*shape)
    length = _HEADER + _outline_size(sizes) + (0 if listed is None else listed.numel())
    seen = torch.empty(_seen_shape(sizes, table, listed), dtype=torch.bool, device=device)
    return torch.empty(length, dtype=torch.int64, device="cpu"), seen


@dataclass(frozen=True)
class Planner(Generic[Window, Schedule]):
    """Makes plans for one kernel, and turns them into its schedules."""

    sequences: Callable[[Outline], Sequences[Window]]
    by_groups: Callable[[list[Group[Window]], Sizes, torch.device], Schedule]
    by_table: Callable[[Tensor, Tensor, Sizes], Schedule]  # from the mask with its empty rows opened, and the others
    # A graph can only pass tensors whose sizes it knows, and a schedule's depend on the mask's values. So the
    # layers pass the plan, and find its schedule here for as long as the plan lives.
    _schedules: dict[int, Schedule] = field(default_factory=dict)

    def plan(
        self,
        fields: list[Tensor],
        listed: Tensor | None,
        block_shape: list[int],
        table: Tensor | None,
        shape: list[int],
        device: torch.device,
    ) -> tuple[Tensor, Tensor]:
        """The plan for an outline and perhaps a block list, or else for a whole mask; and which rows have a key."""
        sizes = Sizes(*shape)
        outline = Outline(*fields) if table is None else Outline.around(table.expand(-1, -1, -1, sizes.keys))
        header = outline.first.new_ones(_HEADER)
        if table is not None:
            header[_IS_EXACT] = (outline.table(device) == table).all()
        plan = torch.cat([header, outline.packed(*sizes), *([] if listed is None else [listed.flatten().long()])]).cpu()
        plan[_SERIAL] = serial = next(_serials)
        if listed is not None:
            plan[_LIST_SHAPE], plan[_BLOCK_SHAPE] = torch.tensor(listed.shape), torch.tensor(block_shape)
        self._schedules[serial], seen = self._schedule(plan, table, sizes, device)
        weakref.finalize(plan.untyped_storage(), self._schedules.pop, serial)
        return plan, seen.expand(_seen_shape(sizes, table, listed)).clone(memory_format=torch.contiguous_format)

    def schedule_of(self, plan: Tensor, table: Tensor | None, sizes: Sizes, device: torch.device) -> Schedule:
        """A copy of a plan, such as a saved-tensor hook makes, can outlive the schedule. That is then made again."""
        return self._schedules.get(int(plan[_SERIAL])) or self._schedule(plan, table, sizes, device)[0]

    def _schedule(
        self, plan: Tensor, table: Tensor | None, sizes: Sizes, device: torch.device
    ) -> tuple[Schedule, Tensor]:
        packed, listed = plan[_HEADER:].tensor_split([_outline_size(sizes)])
        outline, blocks = Outline.unpacked(packed, *sizes), None
        if listed.numel():
            blocks = Blocks(listed.view(plan[_LIST_SHAPE].tolist()).bool(), *plan[_BLOCK_SHAPE].tolist())
        if plan[_IS_EXACT]:
            sequences = self.sequences(outline)
            groups = sequences.groups()
            if groups is not None and (blocks is None or blocks.cover(outline.live_keys, *sequences.spans)):
                return self.by_groups(groups, sizes, device), sent(sequences.seen[:, None, :, None], device)
        if table is None:
            alike = all(part.equal(part[:1].expand_as(part)) for part in outline)
            table = (Outline(*(part[:1] for part in outline)) if alike else outline).table(device)
        if blocks is not None:
            table = table & blocks.table(sizes.queries, sizes.keys, device)
        seen = table.any(-1, keepdim=True)
        return self.by_table(table | ~seen, seen, sizes), seen
