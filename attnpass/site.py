"""An attention call in the one form in which finders, passes and kernels meet."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import sympy
import torch
from torch.fx import Node

from attnpass import compat
from attnpass.graph.modes import Modes
from attnpass.graph.nodes import example
from attnpass.masks import algebra, forms
from attnpass.masks.lift import Lifter
from attnpass.masks.reading import Reading
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE, Axes, Axis, Term


@dataclass(frozen=True)
class Operand:
    """Q, K or V: a term over (batch, head, token, feature)."""

    term: Term
    axes: tuple[Axis, Axis, Axis, Axis]


@dataclass(frozen=True)
class Problem:
    """The mathematics: softmax(mask(softcap(scale * Q.K))) V over `axes`. K and V may have fewer heads than Q."""

    axes: Axes
    dtype: torch.dtype
    query: Operand
    key: Operand
    value: Operand
    scale: float
    mask: Mask = field(default_factory=Mask)
    causal: bool = False  # on top of the mask
    softcap: float = 0.0
    sinks: Term | None = None  # one more score in each row, whose weight goes to no value
    dropout: float = 0.0
    wants_statistics: bool = False  # each row's log-sum-exp or maximum is a result too
    may_be_full: bool = False  # the mask's values may turn out to hide nothing
    read_rows: Term = TRUE  # a test of batch and query. Outside it, any finite result will do.
    unexpressed: str = ""  # why `mask` is not the whole truth, so that only the original call can run

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.query, self.key, self.value

    @property
    def is_grouped(self) -> bool:
        return bool(self.key.axes[1].size != self.axes.head.size)

    @property
    def has_extras(self) -> bool:
        """Whether it needs more than SDPA has."""
        return bool(self.softcap) or self.sinks is not None or self.wants_statistics

    @functools.cached_property
    def whole_mask(self) -> Mask:
        """The mask with the causal flag folded in."""
        if not self.causal:
            return self.mask
        return replace(self.mask, keep=algebra.all_of([self.mask.keep, forms.causal(self.axes)]))

    @functools.cached_property
    def reading(self) -> Reading:
        return Reading.of(self.whole_mask, self.axes)

    def repeated(self, operand: Operand) -> Operand:
        """K or V with a head for each head of Q."""
        head, (batch, kv_head, *inner) = self.axes.head, operand.axes
        if head == kv_head:
            return operand
        term = algebra.substitute(
            operand.term, {kv_head: algebra.floor_div(head, algebra.floor_div(head.size, kv_head.size))}
        )
        return Operand(term, (batch, head, inner[0], inner[1]))


@dataclass(frozen=True)
class Eager:
    """What eager does where the mathematics leaves a choice. A kernel has to do the same."""

    empty_rows: Literal["zero", "nan"] = "zero"  # what a row gives whose scores are all -inf
    rows_as_sdpa: bool = False  # whatever the device's SDPA gives for an empty row is right, its gradient included
    score_dtype: torch.dtype | None = None  # set if eager rounds the masked scores to 16 bits
    # Eager's fused CPU kernel keeps max + log(sum) as one number, and its gradient on empty rows shows that.
    merged_statistics: bool = False
    builds_mask: bool = True  # false if eager never holds a query x key tensor
    kept: frozenset[Node] = frozenset()  # what eager is sure to keep for backward, so that no caller may change it


@dataclass(frozen=True)
class Output:
    """The node that attention's result replaces: reshape it to `split`, permute that by `order`."""

    node: Node
    split: tuple[sympy.Expr, ...] = ()
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class Original:
    """The model's own call of a fused kernel, for as long as it still computes the problem."""

    kind: Literal["sdpa", "flex", "laser"]
    has_mask: bool = False  # even if that hides nothing
    padded_queries: sympy.Expr = sympy.S.Zero  # the last rows of Q, which a wrapper added for its kernel
    outdated: bool = False  # a pass has found a simpler form of the same problem


@dataclass(frozen=True)
class Destination:
    """What a graph is being lowered for."""

    target: str = ""
    compiler: str = ""
    is_preview: bool = False  # the tensors are on another device, and a kernel is only chosen
    captures_graphs: bool = False
    is_edited: bool = False  # a user's pass may yet change the masks


@dataclass(frozen=True)
class Place:
    """Where the attention stands in the graph."""

    lifter: Lifter  # knows the graph's value for each leaf of the terms
    anchor: Node  # a kernel's nodes go just before this one
    output: Output
    consumed: frozenset[Node]  # nodes that a kernel makes useless
    original: Original | None = None
    is_changed: bool = False  # a pass has changed values, so the graph as it stands would be wrong
    producers: frozenset[Node] = frozenset()  # the nodes that make the mask, in mod bodies too
    log2_sum_exp: Node | None = None  # flex_attention's further results, if they are used
    log2_max: Node | None = None
    destination: Destination = Destination()

    @property
    def modes(self) -> Modes:
        return self.lifter.index.modes[self.anchor]


@dataclass(frozen=True)
class Site:
    problem: Problem
    eager: Eager
    place: Place

    @property
    def axes(self) -> Axes:
        return self.problem.axes

    @property
    def target(self) -> str:
        return self.place.destination.target

    @property
    def result(self) -> compat.FakeTensor:
        """The fake tensor of the output."""
        result: compat.FakeTensor = example(self.place.output.node)
        return result

    @property
    def differentiable(self) -> bool:
        results = self.place.output.node, self.place.log2_sum_exp
        return any(example(node).requires_grad for node in results if node is not None)

    def hint(self, size: sympy.Expr) -> int:
        """The size in the call being compiled. For choices of speed only: it adds no guard."""
        return compat.size_hint(size, self.result.fake_mode)

    def holds(self, condition: sympy.Basic) -> bool:
        """Whether a condition on sizes holds. A call in which that changes recompiles."""
        return compat.guard(condition, self.result)

    def with_problem(self, **changes: Any) -> "Site":
        return replace(self, problem=replace(self.problem, **changes))

    def with_place(self, **changes: Any) -> "Site":
        return replace(self, place=replace(self.place, **changes))

    def simplified(self, **changes: Any) -> "Site":
        """The same problem in a simpler form."""
        original = self.place.original
        return self.with_problem(**changes).with_place(original=original and replace(original, outdated=True))

    def changed(self, **changes: Any) -> "Site":
        """Another problem, which the original call does not compute."""
        site = replace(self, eager=replace(self.eager, builds_mask=True))
        return site.with_problem(**changes).with_place(original=None, is_changed=True)


@dataclass(frozen=True)
class Refusal:
    """Attention that cannot be put into the form of a Site."""

    anchor: Node
    reason: str
