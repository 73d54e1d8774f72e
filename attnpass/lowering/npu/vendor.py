"""torch_npu's fusion attention: its numbers, its limits, and how it is called."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from attnpass.compat import npu
from attnpass.masks.bounds import never_negative

TND = "TND"  # the layout that has the tokens of many sequences end to end
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_BATCH, MAX_HEADS, MAX_TOKENS, MAX_HEAD_SIZE = 2_000_000, 256, 1_000_000, 768
MAX_SEQUENCES = 1024  # in one TND call
FLOAT32_HEAD_SIZE_STEP = 4
UNLIMITED = 2**31 - 1  # as pre_tockens or next_tockens
COMPRESSED_MASK_SIZE = 2048
LOWEST_PSE = -(2.0**100)  # swallows any score, is exact in bfloat16, and overflows nowhere in the kernel
STATISTICS_WIDTH = 8  # the last dimension of softmax_max and softmax_sum
ASCEND_910B, ASCEND_950 = 220, 260  # as get_soc_version() numbers them
ASCEND_310B = range(240, 250)  # numbered after the 910B, and without fusion attention
TORCHAIR = "npu"  # its name as a Dynamo backend


class SparseMode(enum.IntEnum):
    DEFAULT = 0
    GIVEN_MASK = 1
    TOP_LEFT_CAUSAL = 2
    BOTTOM_RIGHT_CAUSAL = 3
    BAND = 4


@dataclass(frozen=True)
class Window:
    """The keys that the kernel visits. A band counts from the diagonal that ends at the bottom right."""

    mode: SparseMode
    before: int = UNLIMITED
    after: int = UNLIMITED

    @property
    def is_compressed(self) -> bool:
        return self.mode not in (SparseMode.DEFAULT, SparseMode.GIVEN_MASK)

    @property
    def options(self) -> dict[str, int]:
        if self.mode is SparseMode.DEFAULT:
            return {}
        return {"sparse_mode": int(self.mode), "pre_tockens": self.before, "next_tockens": self.after}


EVERY_KEY, GIVEN_MASK = Window(SparseMode.DEFAULT), Window(SparseMode.GIVEN_MASK)


def window_of(behind: sympy.Expr | None, ahead: sympy.Expr | None, extra_keys: sympy.Expr) -> Window | None:
    """The window for `query - behind <= key <= query + ahead`, if there is one and it leaves no row empty."""
    if ahead is not None and not never_negative(ahead):
        return None
    if behind is None and ahead is None:
        return EVERY_KEY
    if behind is None and ahead in (0, extra_keys):
        return Window(SparseMode.TOP_LEFT_CAUSAL if ahead == 0 else SparseMode.BOTTOM_RIGHT_CAUSAL, after=0)
    before = sympy.expand(UNLIMITED if behind is None else behind + extra_keys)
    after = sympy.expand(UNLIMITED if ahead is None else ahead - extra_keys)
    # The schema takes plain integers, so a symbolic limit would recompile for each length.
    if not all(limit.is_Integer and limit >= 0 for limit in (before, after)):
        return None
    return Window(SparseMode.BAND, min(int(before), UNLIMITED), min(int(after), UNLIMITED))


def new_compressed_mask(device: torch.device) -> Tensor:
    """What every causal and band mode takes as its mask, whatever the real lengths. True is blocked."""
    return torch.ones(COMPRESSED_MASK_SIZE, COMPRESSED_MASK_SIZE, dtype=torch.bool, device=device).triu(1)


@functools.cache
def compressed_mask(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later training call saves it for backward
        return new_compressed_mask(device)


def legal_mask_shape(mask: Sequence[Any], scores: Sequence[Any]) -> tuple[Any, ...]:
    """The smallest of [1,1,Q,K], [B,1,Q,K] and [B,N,Q,K] that a mask of this shape expands to."""
    return (*(mask[:2] if mask[1] == 1 else scores[:2]), *scores[2:])


def has_fusion_attention() -> bool:
    return npu.soc_version() >= ASCEND_910B and npu.soc_version() not in ASCEND_310B


def takes_v3(compiler: str = "") -> bool:
    """The choice that torch_npu's own SDPA makes, except that torchair converts only the first version."""
    return npu.soc_version() < ASCEND_950 and compiler != TORCHAIR


def forward_op(compiler: str = "") -> Any:
    """The first version goes without its overload, as in `torch_npu.npu_fusion_attention`.

    NPU Inductor would turn a call of `.default` into v3, which the Ascend 950 does not run.
    """
    ops = torch.ops.npu
    return ops.npu_fusion_attention_v3.default if takes_v3(compiler) else ops.npu_fusion_attention


def backward_op() -> Any:
    ops = torch.ops.npu
    return (ops.npu_fusion_attention_grad_v3 if takes_v3() else ops.npu_fusion_attention_grad).default


def sequence_ends(query_ends: Tensor, key_ends: Tensor) -> dict[str, Any]:
    """The options of a TND call, from int64 tensors on the host."""
    ends = {"actual_seq_qlen": query_ends, "actual_seq_kvlen": key_ends}
    return ends if takes_v3() else {name: values.tolist() for name, values in ends.items()}
