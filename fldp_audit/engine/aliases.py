"""Copies that torch, for one record alone, might have made as views."""

from torch import Tensor


def memory_of(values: Tensor) -> int:
    return values.untyped_storage().data_ptr()


class PossibleAliases:
    """A write to one of them leaves the others stale. That matters only if they are read again."""

    def __init__(self) -> None:
        # Each tensor is held, so that no other gets its memory.
        self._families: dict[int, dict[int, Tensor]] = {}
        self._stale: set[int] = set()

    def link(self, source: Tensor, copy: Tensor) -> None:
        if source.numel() and (one := memory_of(source)) != (other := memory_of(copy)):
            family = self._families.setdefault(one, {one: source})
            family[other] = copy
            self._families[other] = family

    def note_write(self, values: Tensor) -> None:
        written = memory_of(values)
        self._stale.update(self._families.get(written, {}).keys() - {written})

    def is_stale(self, values: Tensor) -> bool:
        return bool(self._stale) and memory_of(values) in self._stale
