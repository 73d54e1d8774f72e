"""A site as a user's pass or check sees it: plain facts, and edits that are written as FlexAttention-style mods."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.source import Source
from attnpass.masks import algebra, forms
from attnpass.masks.describe import describe
from attnpass.masks.formula import Formula
from attnpass.masks.reading import Reading
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE, Const, Term
from attnpass.site import Site

Mod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@contextlib.contextmanager
def running_user_code(site: Site) -> Iterator[None]:
    """On fake tensors, reading a value makes a symbol, which the next compiler would look for in the graph."""
    result: Any = site.result
    with result.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        yield


class Attention:
    """One attention call of the model, at compile time.

    With dynamic shapes a size is a `torch.SymInt`. Branching on one is safe: the other branch compiles when it is due.
    """

    source: Source  # `module.path (file:line)`, with `.module`, `.file` and `.line`
    device: str  # the target's name
    dtype: torch.dtype
    needs_gradient: bool
    dropout: float
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int

    def __init__(self, site: Site) -> None:
        sizes = {
            "batch": site.axes.batch,
            "heads": site.axes.head,
            "kv_heads": site.problem.key.axes[1],
            "queries": site.axes.query,
            "keys": site.axes.key,
            "head_size": site.problem.query.axes[3],
            "value_size": site.problem.value.axes[3],
        }
        vars(self).update(
            {name: compat.symbolic_size(axis.size, site.result.fake_mode) for name, axis in sizes.items()},
            _site=site,
            source=Source.of(site.place.anchor),
            device=site.target,
            dtype=site.problem.dtype,
            needs_gradient=site.differentiable,
            dropout=site.problem.dropout,
        )
        self._site: Site

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Assigning {name} would have no effect. A pass edits through methods such as keep_where.")

    @property
    def mask(self) -> str:
        """The mask in words, as in the report."""
        site = self._site
        return (
            "custom mod"
            if site.problem.unexpressed
            else describe(site.problem.whole_mask, site.axes.query, site.axes.key)
        )

    @property
    def causal(self) -> bool:
        """Whether it is proven that no query sees a later key, with the last query standing at the last key."""
        mask = self._site.problem.whole_mask
        return algebra.implies(mask.keep if mask.hides else TRUE, forms.causal(self._site.axes, from_end=True))

    @property
    def softcap(self) -> float:
        """0 if there is none."""
        return self._site.problem.softcap


class EditableAttention(Attention):
    """What a pass gets. Each edit acts as if it were written in the model."""

    @classmethod
    def edited_by(cls, function: Callable[["EditableAttention"], Any], site: Site) -> Site | None:
        attention = cls(site)
        if (result := function(attention)) is not None:
            raise TypeError(f"A pass edits its argument and returns nothing, but this one returned {result!r}")
        if attention._site is site:
            return None
        if site.problem.unexpressed:
            raise ValueError(f"The attention at {attention.source} cannot be edited. {site.problem.unexpressed}")
        return attention._site

    def keep_where(self, mod: Mod) -> None:
        """Also hide each key for which `mod(batch, head, query, key)` is false, by adding -inf to its score."""
        keep = self._lifted(mod)
        if keep.dtype != torch.bool:
            raise TypeError(f"keep_where needs a boolean, and the function returns {keep.dtype}")
        dtype = self._score_dtype()
        if keep.at(()) is not TRUE:
            self._add(algebra.where(keep.at(()), Const(0, dtype), Const(-math.inf, dtype)))

    def add_bias(self, mod: Mod) -> None:
        """Add `mod(batch, head, query, key)` to each score."""
        bias = self._lifted(mod)
        if bias.dtype == torch.bool:
            raise TypeError("add_bias needs a number, and the function returns a boolean: use keep_where")
        self._add(bias.to(self._score_dtype()).at(()))

    def scale_by(self, factor: float) -> None:
        """Multiply Q.K by a further factor, ahead of the softcap and the mask."""
        self._edit(scale=self._site.problem.scale * _positive("scale_by", factor))

    def cap_scores(self, softcap: float) -> None:
        """Set the softcap: each score becomes `softcap * tanh(score / softcap)`, ahead of the mask."""
        self._edit(softcap=_positive("cap_scores", softcap))

    def drop_mask(self) -> None:
        """Remove the mask and the bias."""
        vars(self)["_site"] = replace(self._site, eager=replace(self._site.eager, score_dtype=None))
        self._edit(mask=Mask(), causal=False)

    def _edit(self, **changes: Any) -> None:
        vars(self)["_site"] = self._site.changed(**changes)

    def _score_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def _add(self, term: Term) -> None:
        # The causal flag would take on a finite fill that the term brings, so it becomes part of the mask first.
        self._edit(mask=Reading.of(self._site.problem.whole_mask.plus(term), self._site.axes).mask, causal=False)

    def _lifted(self, mod: Mod) -> Formula:
        site = self._site
        result: Any = site.result
        # As inputs of the trace, the symbolic sizes are ones that the mod may close over.
        sizes = [size for size in vars(self).values() if isinstance(size, torch.SymInt)]
        try:
            with compat.faking(result.fake_mode), running_user_code(site), torch.no_grad():
                indices = [torch.zeros((), dtype=torch.int64, device=result.device) for _ in site.axes]
                body = compat.trace_before_autograd(lambda *inputs: mod(*inputs[:4]), [*indices, *sizes])
            for node in body.graph.nodes:
                node.meta["example_value"] = node.meta.get("val")
            axes = [Formula.filled((), torch.int64, axis.value) for axis in site.axes]
            formula = site.place.lifter.call_mod(body, [*axes, *sizes])
            if formula.shape:
                raise ValueError("It returns more than one value.")
        except Exception as error:  # a Declined would read as the pass's own choice, and lose the edit without a word
            raise ValueError(
                "A mod must be elementwise arithmetic on its four indices, numbers and the attention's sizes, "
                f"with & | ~ in the place of `and`, `or`, `not` and `if`. {_first_line(error)}"
            ) from error
        return formula


def _first_line(error: Exception) -> str:
    return ("" if isinstance(error, Declined) else f"{type(error).__name__}: ") + str(error).partition("\n")[0]


def _positive(method: str, number: float) -> float:
    if not 0 < float(number) < math.inf:
        raise ValueError(f"{method} needs a positive number, not {number!r}")
    return float(number)
