"""Files and folders of tables, packed or not. Every file is read, or named to its owner."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError

from fldp_audit.common.errors import Refusal
from fldp_audit.data import dataset
from fldp_audit.data.dataset import Note
from fldp_audit.data.tables.cells import Cells, Source, stack
from fldp_audit.data.tables.delimited import read_delimited
from fldp_audit.data.tables.frames import read_parquet
from fldp_audit.data.tables.statistical import read_arff, read_statistical
from fldp_audit.data.tables.workbooks import read_workbook
from fldp_audit.study import DataOptions

File = Path | zipfile.Path

KINDS = "delimited text, Excel, Parquet, SPSS, Stata, SAS and ARFF"
_READERS: dict[str, Callable[..., Cells]] = {
    **dict.fromkeys([".csv", ".tsv", ".psv", ".tab", ".txt", ".data", ".dat"], read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".xlsb", ".ods"], read_workbook),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".sav", ".zsav"], partial(read_statistical, "sav")),
    **{f".{kind}": partial(read_statistical, kind) for kind in ("por", "dta", "sas7bdat")},
    ".xpt": partial(read_statistical, "xport"),
    ".arff": read_arff,
}
_UNPACKERS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.CompressedInputStream, compression="zstd"),
}
_DAMAGE = OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, RuntimeError
_PIECE = 1 << 26
# What systems and office programs leave in a folder, and what people keep beside their data.
LITTER = re.compile(r"\..*|~\$.*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|.*\.sas7bcat", re.I)
PAPERS = re.compile(
    r"(read_?me|licen[cs]e|sha256sums)([-_ ][^.]*)?(\.txt|\.pdf)?|.*\.(md|toml|py|ipynb|r|do|sps|sas)",
    re.I,
)


def _unpacked_name(file: File) -> PurePath:
    name = PurePath(file.name)
    return PurePath(name.stem) if name.suffix.lower() in _UNPACKERS else name


def is_table(file: File) -> bool:
    return _unpacked_name(file).suffix.lower() in (*_READERS, ".zip") and file.is_file()


class _Reading:
    """Counts the unpacked bytes of all files against one limit."""

    def __init__(self, options: DataOptions) -> None:
        self._options, self._bytes = options, 0
        self.names: set[str] = set()

    def _content(self, file: File) -> bytes:
        unpack, pieces = _UNPACKERS.get(PurePath(file.name).suffix.lower()), []
        # A plain file comes in one piece, which then needs no second copy.
        stored_size = file.stat().st_size if isinstance(file, Path) and not unpack else 0
        dataset.check_bytes(self._bytes + stored_size)
        with file.open("rb") as stored:
            stream = unpack(stored) if unpack else stored
            while piece := stream.read(max(stored_size, _PIECE)):
                self._bytes += len(piece)
                dataset.check_bytes(self._bytes)
                pieces.append(piece)
        return b"".join(pieces)

    def table(self, file: File) -> Cells:
        suffix = _unpacked_name(file).suffix.lower()
        self.names.add(file.name)
        try:
            if suffix == ".zip":
                return self._archive(file)
            reader = _READERS[suffix]
            source = Source(file.name, self._options.facts_of_file(file.name))
            if suffix == ".sas7bdat":
                folder: Any = file.parent
                beside = (folder / f"{stem}.sas7bcat" for stem in (file.stem, "formats"))
                catalog = next((each.read_bytes() for each in beside if each.exists()), None)
                reader = partial(reader, catalog=catalog)
            return reader(self._content(file), source, self._options)
        except (pa.ArrowException, CalamineError, *_DAMAGE) as problem:
            raise Refusal(f"{file.name} cannot be read: {problem}") from problem

    def _archive(self, file: File) -> Cells:
        """It stands for the one table or the one folder in it, or else is a folder itself."""
        with zipfile.ZipFile(pa.BufferReader(self._content(file))) as archive:
            dataset.check_bytes(sum(each.file_size for each in archive.infolist()))
            folder = zipfile.Path(archive)
            while len(inside := _unless_papers(folder)) == 1 and inside[0].is_dir():
                folder = inside[0]
            if any(each.lower().endswith(".zip") for each in archive.namelist()):
                raise Refusal(f"{file.name} holds another archive. Unpack it first.")
            return self.folder(folder, file.name, single_is_site=False)

    def folder(self, folder: File, name: str, *, single_is_site: bool = True) -> Cells:
        tables, passed_over = [], []
        for entry in _entries(folder):
            if entry.name in self._options.ignore_file:
                self.names.add(entry.name)
            elif PAPERS.fullmatch(entry.name) or (entry.is_dir() and not _holds_table(entry)):
                passed_over.append(entry.name)
            elif is_table(entry):
                tables.append(entry)
            else:
                what = (
                    "a folder with tables of its own" if entry.is_dir() else f"no table ({KINDS})"
                )
                raise Refusal(
                    f"{entry.name} in {name} is {what}, and a site might be left out with it. Move"
                    f" or convert it, or give --ignore-file {entry.name}."
                )
        if not tables:
            raise Refusal(f"There are no tables, NumPy arrays, IDX files or LEAF data in {name}.")
        read = [self.table(each) for each in tables]
        for file, cells in zip(tables, read, strict=True):
            if len(cells.sources) > 1:
                raise Refusal(f"{file.name} in {name} holds several tables. Unpack it first.")
        sites = [_unpacked_name(each).stem.removesuffix(".csv") for each in tables]
        cells = stack(read, sites) if single_is_site or len(read) > 1 else read[0]
        note = Note(f"In {name}, these were not read as data: {', '.join(passed_over)}.")
        return cells.noting(note) if passed_over else cells


def _entries(folder: File) -> list[Any]:
    found = (each for each in folder.iterdir() if not LITTER.fullmatch(each.name))
    return sorted(found, key=lambda each: each.name)


def _unless_papers(folder: File) -> list[Any]:
    return [each for each in _entries(folder) if not PAPERS.fullmatch(each.name)]


def _holds_table(folder: File) -> bool:
    """Run folders, which users keep beside their data, do not count."""
    if (folder / "shared" / "run.json").exists():
        return False
    return any(
        _holds_table(each) if each.is_dir() else is_table(each) for each in _unless_papers(folder)
    )


def read_tables(path: Path, options: DataOptions) -> Cells:
    """One table, or a folder or an archive with a table for each site."""
    reading = _Reading(options)
    if path.is_dir():
        wanted = (each for each in _entries(path) if each.name not in options.ignore_file)
        dataset.check_bytes(sum(each.stat().st_size for each in wanted if is_table(each)))
    cells = reading.folder(path, str(path)) if path.is_dir() else reading.table(path)
    if absent := sorted(options.files.keys() - reading.names):
        raise Refusal(f"The study describes the file {absent[0]!r}, which is not in {path}.")
    return cells
