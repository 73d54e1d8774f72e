"""Cuts a mask's outline into independent sequences, and groups those by the window that says their mask."""

import abc
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from attnpass.plans.varlen.outline import Outline

Window = TypeVar("Window")  # a band, as one kernel spells it
# A mask that needs more calls than this is passed whole.
_MOST_GROUPS = 8


@dataclass(frozen=True)
class Group(Generic[Window]):
    """Sequences for one call. Tokens are numbered through the whole batch."""

    window: Window
    queries: Tensor
    keys: Tensor
    query_counts: Tensor
    key_counts: Tensor


class Sequences(abc.ABC, Generic[Window]):
    """With the live keys in order of batch, id and position, each query sees one run of them.

    Queries whose runs overlap make a sequence. A query with an empty run, and a key in no run, belong to none.
    """

    def __init__(self, outline: Outline) -> None:
        batch, keys = outline.live_keys.shape
        ids, ranks = torch.cat([outline.query_ids, outline.key_ids], dim=1).unique(return_inverse=True)
        documents = (ranks + torch.arange(batch)[:, None] * len(ids)) * keys
        query_documents, key_documents = documents[:, :-keys], documents[:, -keys:]

        live = outline.live_keys.flatten().nonzero()[:, 0]
        places, order = (key_documents + torch.arange(keys)).flatten()[live].sort()
        self._keys = live[order]
        starts = torch.searchsorted(places, (query_documents + outline.first.clamp(0, keys)).flatten())
        stops = torch.searchsorted(places, (query_documents + outline.last.clamp(-1, keys - 1) + 1).flatten())
        self.seen = (stops > starts).view(batch, -1)

        seeing = self.seen.flatten().nonzero()[:, 0]
        self._queries = seeing[query_documents.flatten()[seeing].argsort(stable=True)]
        starts, stops = starts[self._queries], stops[self._queries]
        # For each query that sees a key: its batch entry and position, and the positions of its first and last key.
        self.spans = (
            torch.stack([self._queries // self.seen.size(1), self._queries % self.seen.size(1)]),
            self._keys[starts] % keys,
            self._keys[stops - 1] % keys,
        )
        self._runs, self._reached = (starts, stops), stops.cummax(0).values
        opens = torch.ones_like(starts, dtype=torch.bool)
        opens[1:] = starts[1:] >= self._reached[:-1]
        self._cut(opens)

    def _cut(self, opens: Tensor) -> None:
        """Start a sequence at each query that `opens` marks."""
        self._sequence = opens.cumsum(0) - 1  # of each query
        self._first_key, self._query_counts = self._runs[0][opens], self._sequence.bincount()
        self._key_counts = self._reached[self._query_counts.cumsum(0) - 1] - self._first_key
        # From here on, rows and keys are counted within their sequence.
        self._row = _counting(self._query_counts)
        self._start, self._stop = (x - self._first_key[self._sequence] for x in self._runs)

    @abc.abstractmethod
    def _window(self, behind: int | None, ahead: int | None, extra_keys: int) -> Window | None:
        """The kernel's window for `query - behind <= key <= query + ahead`, if it has one. None is no limit."""

    @abc.abstractmethod
    def _band(self, window: Window) -> tuple[Tensor, Tensor]:
        """The first and the last key that the window shows each query, which may lie outside its sequence."""

    def _for_one_call(self, window: Window, fitting: Tensor) -> Tensor:
        """Those of the fitting sequences that the kernel takes at once."""
        return fitting

    def groups(self) -> list[Group[Window]] | None:
        """None if some sequence's mask is not a window, or there are too many kinds."""
        groups: list[Group[Window]] = []
        waiting = torch.ones_like(self._query_counts, dtype=torch.bool)
        while waiting.any():
            # Short sequences fit many windows, so the largest one chooses.
            largest = int((self._query_counts * self._key_counts * waiting).argmax())
            window = self._window_of(largest)
            if window is None or len(groups) == _MOST_GROUPS:
                return None
            fitting = waiting & self._fit(window)
            chosen = self._for_one_call(window, fitting)
            if not (fitting[largest] and chosen.any()):
                return None
            groups.append(self._group(window, chosen))
            waiting &= ~chosen
        return groups

    def _window_of(self, sequence: int) -> Window | None:
        own = self._sequence == sequence
        queries, keys = int(self._query_counts[sequence]), int(self._key_counts[sequence])
        behind, ahead = queries - 1 - int(self._start[own][-1]), int(self._stop[own][0]) - 1
        return self._window(
            behind if behind < queries - 1 else None, ahead if ahead < keys - 1 else None, keys - queries
        )

    def _fit(self, window: Window) -> Tensor:
        """For each sequence, whether the window shows every query exactly its run."""
        first, last = self._band(window)
        start, stop = first.clamp(min=0), self._key_counts[self._sequence].minimum(last + 1)
        misfits = self._sequence[(start != self._start) | (stop != self._stop)]
        return misfits.bincount(minlength=len(self._query_counts)) == 0

    def _group(self, window: Window, chosen: Tensor) -> Group[Window]:
        key_counts = self._key_counts[chosen]
        keys = self._keys[self._first_key[chosen].repeat_interleave(key_counts) + _counting(key_counts)]
        return Group(window, self._queries[chosen[self._sequence]], keys, self._query_counts[chosen], key_counts)


def _counting(counts: Tensor) -> Tensor:
    """0 to count - 1 for each count, end to end."""
    return torch.arange(int(counts.sum())) - (counts.cumsum(0) - counts).repeat_interleave(counts)
