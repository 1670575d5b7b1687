"""The data sets that `--data` knows by name. docs/data.md credits their makers."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fldp_audit.data import constants
from fldp_audit.data.array_dataset import dataset_of_arrays
from fldp_audit.data.arrays import Arrays, read_idx
from fldp_audit.data.dataset import Dataset
from fldp_audit.data.downloads import fetch
from fldp_audit.data.tables.cells import Cells, Source, as_text, stack
from fldp_audit.data.tables.delimited import read_delimited
from fldp_audit.data.tables.frames import of_arrow
from fldp_audit.data.tables.roles import dataset_of
from fldp_audit.study import DataOptions, FileFacts

_HOSPITALS = {
    "cleveland": "Cleveland",
    "hungarian": "Budapest",
    "switzerland": "Switzerland",
    "va": "Long Beach",
}


def _with(cells: Cells, **columns: pa.ChunkedArray) -> Cells:
    return replace(cells, columns=cells.columns | columns)


def _read(file: str, names: list[str]) -> Cells:
    path = fetch(file)
    source = Source(path.name, FileFacts(no_header=True))
    cells = read_delimited(path.read_bytes(), source, DataOptions())
    return replace(cells, columns=dict(zip(names, cells.columns.values(), strict=True)), notes=())


def _breast_cancer(options: DataOptions) -> Dataset:
    from sklearn.datasets import load_breast_cancer  # slow to import

    bunch = load_breast_cancer()
    table = dict(zip(bunch.feature_names.tolist(), bunch.data.T, strict=True))
    cells = of_arrow(pa.table(table | {"diagnosis": bunch.target_names[bunch.target]}))
    return dataset_of(
        cells, replace(options, label=options.label or "diagnosis"), constants.BREAST_CANCER
    )


def _digits(options: DataOptions) -> Dataset:
    from sklearn.datasets import load_digits

    bunch = load_digits()
    return dataset_of_arrays(
        {"x": np.rint(bunch.images * 255 / 16).astype(np.uint8), "y": bunch.target}, options
    )


def _heart(options: DataOptions) -> Dataset:
    header = [*constants.HEART, "disease"]
    cells = stack(
        [_read(f"heart/processed.{file}.data", header) for file in _HOSPITALS],
        list(_HOSPITALS.values()),
    )
    disease = pc.if_else(pc.equal(as_text(cells.columns["disease"]), "0"), "no", "yes")
    cells = _with(cells, disease=disease)
    return dataset_of(cells, replace(options, label=options.label or "disease"), constants.HEART)


def _acute(options: DataOptions) -> Dataset:
    diagnoses = "inflammation", "nephritis"
    cells = _read("acute/diagnosis.data", [*constants.ACUTE, *diagnoses])
    options = replace(
        options, label=options.label or diagnoses[0], drop=(*options.drop, *diagnoses)
    )
    return dataset_of(cells, options, constants.ACUTE)


def _adult(options: DataOptions) -> Dataset:
    header, parts = [*constants.ADULT, "income"], ("data", "test")
    cells = stack([_read(f"adult/adult.{part}", header) for part in parts], parts)
    cells = _with(cells, income=pc.utf8_rtrim(cells.columns["income"], "."))
    whole = of_arrow(pa.table(cells.columns))  # its two files are no sites
    return dataset_of(whole, replace(options, label=options.label or "income"), constants.ADULT)


def _mnist_arrays() -> Arrays:
    files = {
        "x": "train-images-idx3",
        "y": "train-labels-idx1",
        "x_test": "t10k-images-idx3",
        "y_test": "t10k-labels-idx1",
    }
    return {role: read_idx(fetch(f"mnist/{file}-ubyte.gz")) for role, file in files.items()}


def _mnist(options: DataOptions) -> Dataset:
    return dataset_of_arrays(_mnist_arrays(), options)


def _femnist(options: DataOptions) -> Dataset:
    writers = read_idx(fetch("qmnist/qmnist-train-labels-idx2-int.gz"))[:, 2]
    return dataset_of_arrays(_mnist_arrays() | {"client": writers}, options)


BUILT_IN: dict[str, Callable[[DataOptions], Dataset]] = {
    "breast-cancer": _breast_cancer,
    "digits": _digits,
    "heart": _heart,
    "mnist": _mnist,
    "femnist": _femnist,
    "acute": _acute,
    "adult": _adult,
}
