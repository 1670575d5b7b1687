"""Results that are kept as they come, so that a long experiment can go on where it stopped."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from fldp_audit.common import serial
from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.common.progress import Progress, quiet

Result = dict[str, Any]
Part = TypeVar("Part")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1

    def markdown(self) -> str:
        rule = ["---"] * self.text_columns + ["---:"] * (len(self.header) - self.text_columns)
        lines = ("| " + " | ".join(row) + " |\n" for row in (self.header, rule, *self.rows))
        return f"## {self.title}\n\n{''.join(lines)}"


@dataclass
class Notebook:
    folder: Path
    quick: bool = False
    only: tuple[str, ...] = ()
    progress: Progress = quiet
    results: list[Result] = field(default_factory=list)

    def _kept(self, path: Path) -> Result:
        try:
            result = dict(json.loads(path.read_bytes()))
        except ValueError as problem:
            raise Refusal(f"{path} is damaged. Delete it to measure that part again.") from problem
        if result["quick"] != self.quick:
            raise Refusal(
                f"{self.folder} holds the {'quick' if result['quick'] else 'full'} form. Choose"
                " another --out."
            )
        return result

    def measure(
        self, parts: Mapping[str, Part], work: Callable[[str, Part], Result]
    ) -> list[Result]:
        """The results of all parts that were measured before, or are wanted and measured now."""
        for pattern in self.only:
            if not any(fnmatch(name, pattern) for name in parts):
                raise unknown("part", pattern, parts)
        wanted = [
            name
            for name in parts
            if not self.only or any(fnmatch(name, each) for each in self.only)
        ]
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, part in parts.items():
            path = self.folder / f"{name}.json"
            if name in wanted and not path.exists():
                self.progress("Parts", wanted.index(name), len(wanted), name)
                write_atomically(
                    path, serial.dumps({"name": name, "quick": self.quick} | work(name, part))
                )
            if path.exists():
                self.results.append(self._kept(path))
        self.progress("Parts", len(wanted), len(wanted), "")
        return self.results

    def write_tables(self, tables: Iterable[Table]) -> None:
        write_atomically(self.folder / "tables.md", "\n".join(table.markdown() for table in tables))
