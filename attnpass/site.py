"""An attention call in the one form in which finders, passes and kernels meet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass.graph.nodes import example
from attnpass.masks import algebra
from attnpass.masks.lift import Lifter
from attnpass.masks.scores import Mask
from attnpass.masks.terms import Axis, Term


class Axes(NamedTuple):
    batch: Axis
    head: Axis
    query: Axis
    key: Axis

    @classmethod
    def of(cls, *sizes: sympy.Expr) -> "Axes":
        return cls(*(Axis(name, size) for name, size in zip("bhqk", sizes, strict=True)))

    @property
    def causal(self) -> Boolean:
        """What SDPA's `is_causal` means: aligned at the top left."""
        return algebra.at_least(self.query.value, self.key.value)


@dataclass(frozen=True)
class Operand:
    """Q, K or V: a term over (batch, head, token, feature)."""

    term: Term
    axes: tuple[Axis, Axis, Axis, Axis]


@dataclass(frozen=True)
class Output:
    """The node that attention's result replaces: reshape it to `split`, permute that by `order`."""

    node: Node
    split: tuple[sympy.Expr, ...] = ()
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class Site:
    """softmax(mask(softcap(scale * Q.K))) V, over `axes`. K and V may have fewer heads than Q."""

    lifter: Lifter  # knows the graph's value for each leaf of the terms
    anchor: Node  # a kernel's nodes go just before this one
    spelling: str
    axes: Axes
    dtype: torch.dtype
    query: Operand
    key: Operand
    value: Operand
    output: Output
    scale: float
    mask: Mask = field(default_factory=Mask)
    given_mask: bool = False  # the call has a mask, even if that hides nothing
    causal: bool = False  # on top of the mask
    softcap: float = 0.0
    sinks: Term | None = None  # one more score in each row, whose weight goes to no value
    dropout: float = 0.0
    empty_rows: Literal["zero", "nan"] = "zero"  # what a row gives whose scores are all -inf
    score_dtype: torch.dtype | None = None  # set if eager rounds the masked scores to 16 bits
    # Eager's fused CPU kernel keeps max + log(sum) as one number, and its gradient on empty rows shows that.
    merged_statistics: bool = False
    kept: frozenset[Node] = frozenset()  # what eager is sure to keep for backward, so that no caller may change it
    log2_sum_exp: Node | None = None  # flex_attention's further results, if they are used
    log2_max: Node | None = None
    unexpressed: str = ""  # why `mask` is not the whole truth; only the site's own kernel can run it then
    drops_mask_if_full: bool = False
    padded_queries: sympy.Expr = sympy.S.Zero  # the last rows of Q, which a wrapper added for its own kernel
    cross_attention: bool = False  # the lengths may differ, so a kernel for self-attention must not keep the site
    producers: frozenset[Node] = frozenset()  # the nodes that make the mask, in mod bodies too
    consumed: frozenset[Node] = frozenset()  # nodes that a kernel makes useless
    retargeted: Mapping[Node, Callable[..., Any]] = field(default_factory=dict)  # exact edits that passes ask for
    target: str = ""  # the device that the site is lowered for
    rewrites: tuple[str, ...] = ()

    @property
    def result(self) -> torch.Tensor:
        """The fake tensor of the output."""
        result: torch.Tensor = example(self.output.node)
        return result

    @property
    def differentiable(self) -> bool:
        return any(example(node).requires_grad for node in (self.output.node, self.log2_sum_exp) if node is not None)

    @property
    def wants_statistics(self) -> bool:
        return self.log2_sum_exp is not None or self.log2_max is not None

    @property
    def whole_mask(self) -> Mask:
        """The mask with the causal flag folded in."""
        if not self.causal:
            return self.mask
        return replace(self.mask, keep=algebra.all_of([self.mask.keep, self.axes.causal]))

    def edited(self) -> "Site":
        """For a pass that changes values. Some kernels would run a call of these spellings as it was written."""
        return replace(self, spelling=f"edited_{self.spelling}") if self.spelling in ("flex", "laser") else self


@dataclass(frozen=True)
class Refusal:
    """Attention that cannot be put into the form of a Site."""

    anchor: Node
    spelling: str
    reason: str
