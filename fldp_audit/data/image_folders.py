"""Which files of a folder are images, and what the folders above them stand for."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from fldp_audit.common.arrays import Mask
from fldp_audit.common.errors import Refusal
from fldp_audit.data.tables.files import LITTER, PAPERS

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
KINDS = "PNG, JPEG, TIFF, BMP, GIF, WebP or PNM"
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)
_IS_TEST = {"train": False, "test": True, "val": True, "valid": True, "validation": True}
_LAYOUTS = "Use CLASS/image or SITE/CLASS/image, which may be below train/ and test/."


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def way_out(name: str) -> str:
    quoted = f'"{name}"' if " " in name else name
    return f"give --ignore-file {quoted}."


def _entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        yield from (each for each in found if not LITTER.fullmatch(each.name))


def _is_run_folder(folder: str | Path) -> bool:
    return Path(folder, "shared", "run.json").exists()


def holds_images(folder: Path) -> bool:
    """Whether there is an image at the depth of a class's folder. Run folders do not count."""

    def search(below: str | Path, depth: int) -> bool:
        return os.access(below, os.R_OK | os.X_OK) and any(
            depth < 3 and not _is_run_folder(each.path) and search(each.path, depth + 1)
            if each.is_dir()
            else depth > 0 and is_image(each.name)
            for each in _entries(below)
        )

    return folder.is_dir() and search(folder, 0)


class Listing:
    """Every entry below `root` is an image, is passed over, is ignored by name, or is refused."""

    def __init__(self, root: Path, ignored: Collection[str]) -> None:
        self._root = root
        self._ignored = {PurePosixPath(each.replace(os.sep, "/")).as_posix() for each in ignored}
        self.files: list[str] = []
        self.passed_over: list[str] = []
        self.empty_folders: list[str] = []
        try:
            self._visit("", (root.resolve(),))
        except OSError as problem:
            raise Refusal(f"{problem.filename} cannot be read: {problem.strerror}.") from problem
        self.files.sort()
        self.passed_over.sort()

    def _visit(self, prefix: str, above: tuple[Path, ...]) -> None:
        for entry in sorted(_entries(self._root / prefix), key=lambda each: each.name):
            name = prefix + entry.name
            if name in self._ignored or entry.name in self._ignored:
                continue
            if entry.is_dir():
                self._enter(name, above)
            elif is_image(name) and entry.is_file():
                self.files.append(name)
            elif PAPERS.fullmatch(entry.name):
                self.passed_over.append(name)
            else:
                raise Refusal(
                    f"{name} in {self._root} is no image ({KINDS}). Move or convert it, or"
                    f" {way_out(name)}"
                )

    def _enter(self, name: str, above: tuple[Path, ...]) -> None:
        folder, count = (self._root / name).resolve(), len(self.files)
        if folder in above:
            raise Refusal(f"{name} links to a folder that holds it. Remove it, or {way_out(name)}")
        if _is_run_folder(folder):
            self.passed_over.append(name)
            return
        self._visit(f"{name}/", (*above, folder))
        if len(self.files) == count:
            self.empty_folders.append(name)


@dataclass(frozen=True)
class Layout:
    labels: list[str] | None = None
    sites: list[str] | None = None
    is_test: Mask | None = None


def layout_of(listing: Listing) -> Layout:
    if listing.empty_folders:
        name = listing.empty_folders[0]
        raise Refusal(f"The folder {name} holds no images. Fill or remove it, or {way_out(name)}")
    paths = [name.split("/") for name in listing.files]
    _check_depths(listing.files)
    tops, is_test = sorted({path[0] for path in paths}), None
    # Beside other classes, "train" may be the vehicle.
    names = {top.lower() for top in tops}
    if "train" in names and (len(paths[0]) > 2 or names <= _IS_TEST.keys()):
        for top in tops:
            if top.lower() not in _IS_TEST:
                raise Refusal(
                    f"The folder {top} is beside train/, but is not named test, val, valid or"
                    f" validation. Rename it, or {way_out(top)}"
                )
        is_test = np.array([_IS_TEST[path[0].lower()] for path in paths])
        paths = [path[1:] for path in paths]
    if len(paths[0]) not in (2, 3):
        raise Refusal(f"The folders above {listing.files[0]} do not give its class. {_LAYOUTS}")
    return Layout(
        labels=[path[-2] for path in paths],
        sites=[path[0] for path in paths] if len(paths[0]) == 3 else None,
        is_test=is_test if is_test is not None and is_test.any() else None,
    )


def _check_depths(files: list[str]) -> None:
    depths = np.array([name.count("/") for name in files])
    is_usual = depths == np.bincount(depths).argmax()
    if not is_usual.all():
        odd, usual = files[is_usual.argmin()], files[is_usual.argmax()]
        raise Refusal(
            f"{odd} is not as many folders deep as {usual}. {_LAYOUTS} Move it, or {way_out(odd)}"
        )
