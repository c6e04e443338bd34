"""Noticing that a later verify has overwritten a window's snapshots. The library sees that only for records."""

import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._pools import Pool

# For each piece of memory, the last verify that took snapshots there.
_latest = weakref.WeakKeyDictionary[torch.UntypedStorage, "_Link"]()


class Taken:
    """Where one verify put its snapshots: for each sequence and position, an address."""

    def __init__(self, snapshots: Sequence[Pool | None], slots: Tensor | None, lengths: Tensor | int, padding: int):
        states = {position: pool.stored_states for position, pool in enumerate(snapshots) if pool}
        some = next(iter(states.values()))
        self.starts = {position: tensor.data_ptr() for position, tensor in states.items()}
        self.stride, self.count = max(some.stride(0), 1) * some.element_size(), len(some)
        self.slots, self.lengths, self.padding = slots, lengths, padding

    def may_meet(self, other: "Taken") -> bool:
        """False for other layers' pools in one allocation, whether they follow each other or are interleaved."""
        return any(
            -self.count < (own - start) / self.stride < other.count and (own - start) % self.stride == 0
            for own in self.starts.values()
            for start in other.starts.values()
        )

    def addresses(self, sequences: int, device: torch.device) -> Tensor:
        """int64 [sequences, positions], with 0 where there is none."""
        numbers = torch.arange(sequences, device=device)
        found = torch.zeros(sequences, max(self.starts) + 1, dtype=torch.int64, device=device)
        for position, start in self.starts.items():
            slots = numbers if self.slots is None else self.slots[:, position].long()
            is_taken = ((slots != self.padding) | (self.slots is None)) & (position < self.lengths)
            found[:, position] = (start + slots * self.stride) * is_taken
        return found


class _Link:
    """Verifies in the order of their calls. Only a window that is still there keeps the later ones alive."""

    def __init__(self, taken: Taken, sequences: int) -> None:
        self.taken, self.sequences = taken, sequences
        self.next: _Link | None = None

    def later(self) -> Iterator["_Link"]:
        link = self.next
        while link:
            yield link
            link = link.next


class Claim:
    """A window's hold on its snapshots."""

    def __init__(self, snapshots: Sequence[Pool | None], taken: Taken, sequences: int) -> None:
        self._taken, self._links = taken, list[_Link]()
        for storage in {pool.stored_states.untyped_storage() for pool in snapshots if pool}:
            self._links.append(link := _Link(taken, sequences))
            if earlier := _latest.get(storage):
                earlier.next = link
            _latest[storage] = link

    def without_replaced(self, accepted: Tensor) -> Tensor:
        """With -1, which the library refuses, for each sequence whose snapshots were overwritten."""
        later = {link.taken: link.sequences for own in self._links for link in own.later()}
        written = [
            taken.addresses(sequences, accepted.device).flatten()
            for taken, sequences in later.items()
            if self._taken.may_meet(taken)
        ]
        if not written:
            return accepted
        own = self._taken.addresses(len(accepted), accepted.device)
        return accepted.masked_fill((torch.isin(own, torch.cat(written)) & (own != 0)).any(1), -1)
