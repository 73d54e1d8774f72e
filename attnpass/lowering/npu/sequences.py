"""The windows and the limits by which fusion attention groups sequences."""

import sympy
from torch import Tensor

from attnpass.lowering.npu import vendor
from attnpass.lowering.npu.vendor import SparseMode, Window
from attnpass.lowering.varlen.sequences import Sequences


class FusionSequences(Sequences[Window]):
    def _window(self, behind: int | None, ahead: int | None, extra_keys: int) -> Window | None:
        return vendor.window_of(*(None if x is None else sympy.Integer(x) for x in (behind, ahead, extra_keys)))

    def _band(self, window: Window) -> tuple[Tensor, Tensor]:
        diagonal = self._row
        if window.mode is not SparseMode.TOP_LEFT_CAUSAL:
            diagonal = diagonal + (self._key_counts - self._query_counts)[self._sequence]
        return diagonal - window.before, diagonal + window.after

    def _for_one_call(self, window: Window, fitting: Tensor) -> Tensor:
        chosen = fitting & (fitting.cumsum(0) <= vendor.MAX_SEQUENCES)
        for counts in (self._query_counts, self._key_counts):
            chosen &= (counts * chosen).cumsum(0) <= vendor.MAX_TOKENS
        return chosen
