"""How a column becomes model input, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ColumnCode:
    """How one column is encoded.

    A number is clipped to `range` and scaled, or compressed by asinh where no range could be found.
    A category is one-hot over the listed `categories` and "missing"; or over the hash `buckets`
    found to be common, with all others sharing `shared_slots` by hash.
    """

    name: str
    kind: str
    estimated: bool = False
    range: tuple[float, float] | None = None
    flags_missing: bool = False
    categories: tuple[str, ...] = ()
    buckets: tuple[int, ...] = ()
    shared_slots: int = 1

    @property
    def width(self) -> int:
        if self.kind == "category":
            return len(self.categories) + len(self.buckets) + self.shared_slots
        return 1 + self.flags_missing
