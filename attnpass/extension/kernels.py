"""Makes a Kernel of a user's function. Its parameters say which sites it can take."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnpass import compat
from attnpass.errors import ConfigError, Declined
from attnpass.extension.attention import Attention, running_user_code, without_zero_bias
from attnpass.extension.call import Call
from attnpass.extension.edits import Watch
from attnpass.graph.nodes import example
from attnpass.lowering.kernel import Attended, Kernel
from attnpass.masks import pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE, float_dtype
from attnpass.site import Site

FEATURES = ("scale", "mask", "bias", "causal", "groups", "softcap", "sinks", "dropout")
# From here down a fill leaves a hidden key no weight beside a visible one, and nothing of its score.
_SWALLOWING_ADDED, _SWALLOWING_WRITTEN = -1e30, -1e9


class UserKernel:
    def __init__(
        self, name: str, function: Callable[..., Tensor], check: Callable[[Attention], None] | None, watch: Watch
    ) -> None:
        self._name, self._function, self._check, self._watch = name, function, check, watch
        self._takes = _features_of(name, function)

    def as_kernel(self, summary: str) -> Kernel:
        return Kernel(self._name, summary, self.check, self.emit)

    def check(self, site: Site, requested: bool) -> None:
        if not requested:
            raise Declined("It runs only when listed in `kernels`.")
        self._watch.guard(site)
        if site.unexpressed:
            raise Declined(site.unexpressed)
        if site.wants_statistics:
            raise Declined("The log-sum-exp is read, and the function returns only the output.")
        needs = {"softcap": site.softcap, "sinks": site.sinks is not None, "dropout": site.dropout}
        for feature in filter(needs.get, needs):
            self._require(feature)
        self._mask(site)
        if self._check is not None and (result := self._check(Attention(site))) is not None:
            raise TypeError(f"A check raises attnpass.Declined or returns nothing, but this one returned {result!r}")

    def _require(self, feature: str, because: str = "") -> None:
        if feature not in self._takes:
            raise Declined(f"The site needs `{feature}`{because}, and the function has no such parameter.")

    def _mask(self, site: Site) -> Mask:
        """What is left for `mask` and `bias` to say. A fill that stays finite asks for the mean of V on empty rows."""
        flagged = site.mask.is_empty and "causal" in self._takes
        mask = without_zero_bias(site.mask if flagged else site.whole_mask)
        if mask.keep is TRUE:
            mask = Mask(bias=mask.bias)
        elif mask.fill != -math.inf and not _only_hides(mask, site):
            if not mask.adds_score:
                raise Declined(f"Hidden scores are overwritten with {mask.fill:g}, which no mask or bias says here.")
            self._require("bias", f" for its fill of {mask.fill:g}")
            mask = Mask(bias=mask.as_bias(_bias_dtype(mask, site)))
        if mask.bias is not None:
            self._require("bias")
            if site.score_dtype is not None:
                raise Declined("Eager rounds the biased scores to 16 bits, and empty rows would differ.")
        elif mask.keep is not TRUE and "bias" not in self._takes:
            self._require("mask")
        return mask

    def emit(self, site: Site, emitter: Emitter) -> Attended:
        mask = self._mask(site)
        call = Call(
            self._function,
            self._takes,
            site.scale,
            site.softcap,
            site.dropout,
            causal=site.causal and mask.is_empty,
            # A sink takes all the weight of an empty row.
            empty_rows="zero" if site.sinks is not None else site.empty_rows if mask.fill == -math.inf else "mean",
            adds_score=mask.adds_score,
            differentiable=site.differentiable,
            merged_statistics=site.merged_statistics,
        )
        bias = None if mask.bias is None else pointwise.as_float(mask.bias, _bias_dtype(mask, site))
        terms = None if mask.keep is TRUE else mask.keep, bias, site.sinks
        operands: list[Node | None] = [emitter.whole(x.term, x.axes) for x in (site.query, site.key, site.value)]
        operands += [None if term is None else emitter.tensor(term, site.axes) for term in terms]

        # The next compiler traces through this node, so autograd.Functions and custom ops keep their gradients.
        # No cache goes stale: AOTAutograd's has no key for a local function, and Inductor's sees the traced ops.
        def attend(*tensors: Any) -> Tensor:
            return call(*tensors)

        attend.__name__ = attend.__qualname__ = self._name
        with running_user_code(site):
            _rehearse(call, example(operands), site)
            return Attended(emitter.call(attend, *operands))


def _features_of(name: str, function: Callable[..., Tensor]) -> tuple[str, ...]:
    try:
        signature = inspect.signature(function)
        takes = tuple(feature for feature in FEATURES if feature in list(signature.parameters)[3:])
        signature.bind(None, None, None, **dict.fromkeys(takes))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"The kernel {name!r} must take query, key, value, and by name any of {', '.join(FEATURES)}: {error}"
        ) from error
    if "scale" not in takes:
        hidden = any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values())
        hint = " A module, a custom op or a decorator hides its parameters: call it from a function that names them."
        raise ConfigError(f"The kernel {name!r} needs a parameter named scale, the factor on Q.K.{hint * hidden}")
    return takes


def _only_hides(mask: Mask, site: Site) -> bool:
    """Whether the finite fill acts as a boolean mask, but for empty rows whose value `Call` knows."""
    if mask.bias is not None or mask.fill > (_SWALLOWING_ADDED if mask.adds_score else _SWALLOWING_WRITTEN):
        return False
    return site.sinks is not None or not (site.dropout or (site.softcap and mask.adds_score and site.differentiable))


def _bias_dtype(mask: Mask, site: Site) -> torch.dtype:
    """That of Q, unless that would round the bias or the fill."""
    dtype = site.dtype if mask.bias is None else torch.promote_types(site.dtype, float_dtype(mask.bias) or site.dtype)
    exact = pointwise.constant(mask.fill, dtype).value == mask.fill
    return dtype if exact else torch.promote_types(dtype, torch.float32)


def _rehearse(call: Call, operands: list[Tensor | None], site: Site) -> None:
    """Run forward and backward on fake tensors, while a fault can still leave the graph as it was."""
    result: Any = site.result

    def stand_in(like: Tensor | None) -> Any:
        if like is None:
            return None
        # The clone, because autograd would refuse a write to a leaf in words that do not name the cause.
        return torch.empty_like(like, requires_grad=like.requires_grad and site.differentiable).clone()

    def strictly(*args: Any, **kwargs: Any) -> Tensor:
        given = dict(zip(("query", "key", "value"), args, strict=True)) | kwargs
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        versions = {name: x._version for name, x in tensors.items()}
        out = call.function(*args, **kwargs)
        if written := [name for name, x in tensors.items() if x._version != versions[name]]:
            raise ValueError(f"It writes to {written[0]}, which belongs to the model")
        wanted = {name: x for name, x in tensors.items() if x.requires_grad}
        if wanted and isinstance(out, Tensor):
            gradients: Any = [None] * len(wanted)
            if out.requires_grad:
                gradients = torch.autograd.grad(out, list(wanted.values()), torch.ones_like(out), allow_unused=True)
            if lost := [name for name, gradient in zip(wanted, gradients, strict=True) if gradient is None]:
                raise Declined(f"The site needs a gradient for {lost[0]}, and the function gives none.")
        return out

    with compat.faking(result.fake_mode), torch.set_grad_enabled(site.differentiable):
        replace(call, function=strictly)(*map(stand_in, operands))
