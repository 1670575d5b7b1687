"""How a column becomes model input, as plain data."""

from dataclasses import dataclass

HASH_BUCKETS = 4096
HASHED_SLOTS = 16  # the inputs that categories share where the common ones are not known
REACH = 2.5  # a range is mapped to ±REACH, so mean ± REACH deviations gives a deviation of 1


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
    def is_declared(self) -> bool:
        """Whether it is complete without any look at the rows."""
        return not self.estimated and bool(self.kind == "yes/no" or self.range or self.categories)

    @property
    def width(self) -> int:
        if self.kind == "category":
            return len(self.categories) + len(self.buckets) + self.shared_slots
        return 1 + self.flags_missing


Codes = tuple[ColumnCode, ...]
