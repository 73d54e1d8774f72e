"""Makes a Kernel of a user's function. Its parameters say which sites it can take."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnpass import compat
from attnpass.errors import ConfigError, Declined
from attnpass.extension.attention import Attention, running_user_code
from attnpass.extension.edits import Watch
from attnpass.lowering import repairs
from attnpass.lowering.kernel import Attended, Choice, require_expressed
from attnpass.masks import pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.reading import Fill
from attnpass.masks.terms import TRUE, Term, axes_in, float_dtype
from attnpass.plans.skipping import Skipping
from attnpass.site import Operand, Site

FEATURES = ("scale", "mask", "bias", "causal", "groups", "softcap", "sinks", "dropout")
_TENSORS = ("query", "key", "value", "mask", "bias", "sinks")


class UserKernel:
    def __init__(
        self, name: str, function: Callable[..., Tensor], check: Callable[[Attention], None] | None, watch: Watch
    ) -> None:
        self._name, self._function, self._check, self._watch = name, function, check, watch
        self._takes = _features_of(name, function)

    def select(self, site: Site, requested: bool) -> Choice:
        problem = site.problem
        if not requested:
            raise Declined("It runs only when listed in `kernels`.")
        self._watch.guard(site)
        require_expressed(site)
        if problem.wants_statistics:
            raise Declined("The log-sum-exp is read, and the function returns only the output.")
        needs = {"softcap": problem.softcap, "sinks": problem.sinks is not None, "dropout": problem.dropout}
        for feature in filter(needs.get, needs):
            self._require(feature)
        keep, bias = self._mask(site)
        if self._check is not None and (result := self._check(Attention(site))) is not None:
            raise TypeError(f"A check raises attnpass.Declined or returns nothing, but this one returned {result!r}")
        keys_and_values = [x if "groups" in self._takes else problem.repeated(x) for x in (problem.key, problem.value)]
        operands = [problem.query, *keys_and_values]
        call = functools.partial(
            self._call, problem.scale, problem.causal and keep is bias is None, problem.softcap, problem.dropout
        )
        with running_user_code(site):
            _rehearse(call, self._function, _stand_ins(site, operands, keep, bias), site)
        emit = functools.partial(self._emit, site, operands, keep, bias, functools.partial(call, self._function))
        return Choice(emit, Skipping.NONE if problem.whole_mask.is_empty else Skipping.UNKNOWN)

    def _require(self, feature: str, because: str = "") -> None:
        if feature not in self._takes:
            raise Declined(f"The site needs `{feature}`{because}, and the function has no such parameter.")

    def _mask(self, site: Site) -> tuple[Term | None, Term | None]:
        """The predicate and the bias that are left for `mask` and `bias` to say."""
        reading = site.problem.reading
        if site.problem.mask.is_empty and "causal" in self._takes:
            return None, None
        dtype = torch.promote_types(
            site.problem.dtype, (reading.bias is not None and float_dtype(reading.bias)) or site.problem.dtype
        )
        keep = None if reading.keep is TRUE else reading.keep
        bias = None if reading.bias is None else pointwise.as_float(reading.bias, dtype)
        if reading.fill is not Fill.HIDES and not _only_hides(site):
            if reading.overwrites:
                raise Declined(
                    f"Hidden scores are overwritten with {reading.mask.fill:g}, which no mask or bias says here."
                )
            self._require("bias", f" for its fill of {reading.mask.fill:g}")
            keep, bias = (
                None,
                reading.mask.as_bias(dtype if reading.holds_fill(dtype) else torch.promote_types(dtype, torch.float32)),
            )
        if bias is not None:
            self._require("bias")
            if site.eager.score_dtype is not None:
                raise Declined("Eager rounds the biased scores to 16 bits, and empty rows would differ.")
        elif keep is not None and "bias" not in self._takes:
            self._require("mask")
        return keep, bias

    def _emit(
        self, site: Site, operands: list[Operand], keep: Term | None, bias: Term | None, call: Any, emitter: Emitter
    ) -> Attended:
        query, key, value = (emitter.whole(x.term, x.axes) for x in operands)
        shown, added, sinks = (
            None if x is None else emitter.tensor(x, site.axes) for x in (keep, bias, site.problem.sinks)
        )
        sees_bad_key: Node | None = None
        if keep is not None:
            key, sees_bad_key = repairs.without_bad_keys(key, site, emitter)
        rows = repairs.opened(shown, added, site, emitter)

        # The next compiler traces through this node, so autograd.Functions and custom ops keep their gradients.
        # No cache goes stale: AOTAutograd's has no key for a local function, and Inductor's sees the traced ops.
        def attend(*tensors: Any) -> Any:
            return call(*tensors)

        attend.__name__ = attend.__qualname__ = self._name
        with running_user_code(site):
            out = emitter.call(attend, query, key, value, rows.keep, rows.bias, sinks)
        out = repairs.restored(out, rows.seen, site, emitter, keep is not None and site.problem.reading.averages)
        return Attended(repairs.poisoned(out, sees_bad_key, emitter))

    def _call(self, scale: float, causal: bool, softcap: float, dropout: float, function: Any, *tensors: Any) -> Tensor:
        query, key, value, keep, bias, sinks = tensors
        if keep is not None and "mask" not in self._takes:
            bias = torch.where(keep, query.new_zeros(()) if bias is None else bias, -math.inf)
        keep, bias = (None if x is None else x.expand(-1, -1, query.size(2), key.size(2)) for x in (keep, bias))
        features: dict[str, Any] = {"mask": keep, "bias": bias, "sinks": sinks, "groups": query.size(1) // key.size(1)}
        features |= {"scale": scale, "causal": causal, "softcap": softcap, "dropout": dropout}
        out = function(query, key, value, **{name: features[name] for name in self._takes})
        shape = (*query.shape[:3], value.size(3))
        if not isinstance(out, Tensor) or out.shape != shape or out.device != query.device:
            got = f"{tuple(out.shape)} on {out.device}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise TypeError(f"A kernel returns one tensor of shape {shape} on {query.device}, and this returned {got}")
        return out.to(query.dtype)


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


def _only_hides(site: Site) -> bool:
    """Whether the finite fill acts as a boolean mask, but for empty rows whose value the repair knows."""
    problem, reading = site.problem, site.problem.reading
    if reading.bias is not None or reading.fill is not Fill.WEIGHTLESS:
        return False
    capped_gradient = problem.softcap and not reading.overwrites and site.differentiable
    return problem.sinks is not None or not (problem.dropout or capped_gradient)


def _stand_ins(site: Site, operands: list[Operand], keep: Term | None, bias: Term | None) -> list[Tensor | None]:
    """Fake tensors like those that the function will get."""

    def like(term: Term, sizes: list[Any]) -> Tensor:
        learns = site.differentiable and float_dtype(term) is not None and site.place.lifter.needs_gradient(term)
        shape = [compat.symbolic_size(size, site.result.fake_mode) for size in sizes]
        options: dict[str, Any] = {"dtype": float_dtype(term) or torch.bool, "device": site.result.device}
        # The clone, because autograd would refuse a write to a leaf in words that do not name the cause.
        return torch.empty(shape, requires_grad=learns, **options).clone()

    with compat.faking(site.result.fake_mode), torch.set_grad_enabled(site.differentiable):
        tensors: list[Tensor | None] = [like(x.term, [axis.size for axis in x.axes]) for x in operands]
        for term in (keep, bias, site.problem.sinks):
            tensors.append(
                None if term is None else like(term, [x.size if x in axes_in(term) else 1 for x in site.axes])
            )
    return tensors


def _rehearse(call: Callable[..., Tensor], function: Any, tensors: list[Tensor | None], site: Site) -> None:
    """Run forward and backward on fake tensors, so that a function that cannot take the site is never chosen."""

    def strictly(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_TENSORS, args, strict=False)) | kwargs
        named = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        versions = {name: x._version for name, x in named.items()}
        out = function(*args, **kwargs)
        if written := [name for name, x in named.items() if x._version != versions[name]]:
            raise ValueError(f"It writes to {written[0]}, which belongs to the model")
        wanted = {name: x for name, x in named.items() if x.requires_grad}
        if wanted and isinstance(out, Tensor):
            gradients: Any = [None] * len(wanted)
            if out.requires_grad:
                gradients = torch.autograd.grad(out, list(wanted.values()), torch.ones_like(out), allow_unused=True)
            if lost := [name for name, gradient in zip(wanted, gradients, strict=True) if gradient is None]:
                raise Declined(f"The site needs a gradient for {lost[0]}, and the function gives none.")
        return out

    plain = torch.autocast(site.result.device.type, enabled=False)
    with compat.faking(site.result.fake_mode), torch.set_grad_enabled(site.differentiable), plain:
        call(strictly, *tensors)
