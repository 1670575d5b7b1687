"""Writes in place, whose effect must not depend on whether a reshape made a view or a copy."""

from torch import Tensor


def memory_of(values: Tensor) -> int:
    return values.untyped_storage().data_ptr()


class PossibleAliases:
    """A family has copies that one record alone might have had as views. A write leaves the others stale."""

    def __init__(self) -> None:
        # Each tensor is held, so that no other gets its memory.
        self._families: dict[int, dict[int, Tensor]] = {}
        self._stale: set[int] = set()
        self._needed: dict[int, Tensor] = {}

    def link(self, source: Tensor, copy: Tensor) -> None:
        if source.numel() and (one := memory_of(source)) != (other := memory_of(copy)):
            family = self._families.setdefault(one, {one: source})
            family[other] = copy
            self._families[other] = family

    def keep(self, values: Tensor) -> None:
        """A layer's input, which its weights' gradients will need."""
        self._needed[memory_of(values)] = values

    def may_be_needed(self, values: Tensor) -> bool:
        """Whether a write could spoil the backward pass, which autograd would notice only for a view."""
        memory = memory_of(values)
        family = self._families.get(memory, {})
        return bool(family and values.requires_grad) or any(
            e in self._needed for e in (memory, *family)
        )

    def note_write(self, values: Tensor) -> None:
        written = memory_of(values)
        self._stale.update(self._families.get(written, {}).keys() - {written})

    def is_stale(self, values: Tensor) -> bool:
        return bool(self._stale) and memory_of(values) in self._stale
