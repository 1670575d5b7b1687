"""Arrays, built-in data and downloads."""

import gzip
import hashlib
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch

from fldp_audit import Failure, Refusal, Study, check
from fldp_audit.api.simulation import load_data as load
from fldp_audit.data import built_in, downloads

IMAGES, LABELS = (
    np.random.default_rng(0).integers(0, 256, (12, 28, 28), np.uint8),
    np.arange(12, dtype=np.uint8) % 3,
)


def idx(array):
    kind = {"uint8": 8, "int32": 12}[array.dtype.name]
    return gzip.compress(
        bytes([0, 0, kind, array.ndim])
        + np.array(array.shape, ">u4").tobytes()
        + array.astype(array.dtype.newbyteorder(">")).tobytes()
    )


def write_mnist(folder):
    folder.mkdir()
    for part, rows in ("train", slice(9)), ("t10k", slice(9, None)):
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(idx(IMAGES[rows]))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(idx(LABELS[rows]))
    return folder


def test_idx_numpy_and_leaf_give_the_same_images(tmp_path):
    np.savez(
        tmp_path / "keras.npz",
        x_train=IMAGES[:9, :, :, None],
        y_train=LABELS[:9],
        x_test=IMAGES[9:, :, :, None],
        y_test=LABELS[9:],
    )
    for part, users in {
        "train": {"ann": slice(5), "bo": slice(5, 9)},
        "test": {"cy": slice(9, None), "ann": slice(0)},
    }.items():
        (tmp_path / "leaf" / part).mkdir(parents=True)
        content = {
            user: {
                "x": (1 - IMAGES[rows].reshape(-1, 784) / 255).tolist(),
                "y": LABELS[rows].tolist(),
            }
            for user, rows in users.items()
        }
        (tmp_path / "leaf" / part / "all.json").write_text(json.dumps({"user_data": content}))
    for data in write_mnist(tmp_path / "idx"), tmp_path / "keras.npz", tmp_path / "leaf":
        dataset = load(Study(data=data))
        np.testing.assert_array_equal(dataset.array[:, 0], IMAGES)
        assert (dataset.labels.codes.tolist(), dataset.is_test.sum()) == (LABELS.tolist(), 3)
    assert dataset.sites.names == ["ann", "bo"]


def test_leaf_with_text_or_an_empty_user_is_refused_by_name(tmp_path):
    (tmp_path / "train").mkdir()
    for own, message in (
        ({"x": ["to be"], "y": ["o"]}, "holds text"),
        ({"x": [], "y": []}, "no rows"),
    ):
        (tmp_path / "train/all.json").write_text(json.dumps({"user_data": {"ann": own}}))
        with pytest.raises(Refusal, match=f"'ann'.* {message}"):
            load(Study(data=tmp_path))


def test_a_matrix_is_a_table_for_built_in_models_and_unchanged_for_others():
    x = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
    assert list(load(Study(data=(x, LABELS))).columns) == ["x0", "x1", "x2", "x3"]
    assert list(load(Study(data=np.c_[x, LABELS], label="4")).columns) == ["0", "1", "2", "3"]
    np.testing.assert_array_equal(load(Study(data=(x, LABELS), model="own.py:make")).array, x)
    np.testing.assert_array_equal(
        load(
            Study(data=torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(LABELS)))
        ).array,
        x,
    )


def test_bad_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}, {}]), y=[0, 1])
    (write_mnist(tmp_path / "cut") / "train-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(gzip.decompress(idx(IMAGES))[:-9])
    )
    holes = np.where(np.arange(12)[:, None, None] == 4, np.nan, IMAGES)
    cases = {
        "pickles": tmp_path / "objects.npz",
        "cut short": tmp_path / "cut",
        "12 rows": (IMAGES, LABELS[:5]),
        "Row 5": (holes, LABELS),
        "Did you mean 'mnist'": "mnst",
    }
    for message, data in cases.items():
        with pytest.raises(Refusal, match=message):
            load(Study(data=data))


def test_built_in_formats(tmp_path, monkeypatch):
    """On made-up rows in each set's own format."""
    heart = "50.0,1.0,4.0,120,200,0,0,150,1,.5,?,?,?,0\n60,0,2,?,0,?,1,100,0,2,2,1,7,3\n"
    adult = "30, ?, 1000, 9th, 5, Widowed, Sales, Wife, Other, Female, 0, 0, 40, Peru, "
    texts = {
        f"heart/processed.{name}.data": heart
        for name in ("cleveland", "hungarian", "switzerland", "va")
    }
    texts |= {
        "adult/adult.data": f"{adult}>50K\n{adult}<=50K\n\n",
        "adult/adult.test": f"|1x3 Not data\n{adult}>50K.\n{adult}<=50K.\n",
    }
    texts["acute/diagnosis.data"] = (
        "36,5\tno\tyes\tno\tno\tno\tno\tyes\r\n39,0\tyes\tno\tno\tno\tno\tyes\tyes\r\n" * 2
    )
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-16" if "acute" in name else "ascii", newline="")
    (write_mnist(tmp_path / "mnist").with_name("qmnist")).mkdir()
    (tmp_path / "qmnist/qmnist-train-labels-idx2-int.gz").write_bytes(
        idx(np.repeat(np.arange(9, dtype=np.int32)[:, None] // 5, 8, 1))
    )
    monkeypatch.setattr(built_in, "fetch", tmp_path.joinpath)
    heart, adult, acute, femnist = (
        load(Study(data=name)) for name in ("heart", "adult", "acute", "femnist")
    )
    assert (heart.labels.codes.tolist(), heart.sites.names[0]) == ([0, 1] * 4, "Cleveland")
    assert np.isnan(heart.columns["chol"].values).tolist() == [False, True] * 4
    assert (adult.labels.keys, adult.sites, adult.rows_where("SEX", "female").sum()) == (
        ["<=50k", ">50k"],
        None,
        4,
    )
    assert (acute.columns["temperature"].values.tolist(), len(acute.columns)) == ([36.5, 39] * 2, 6)
    assert np.bincount(femnist.sites.codes[~femnist.is_test]).tolist() == [5, 4]


@pytest.mark.usefixtures("public_data")
@pytest.mark.parametrize(
    ("name", "rows"),
    [("heart", 920), ("acute", 120), ("adult", 48_842), ("mnist", 70_000), ("femnist", 70_000)],
)
def test_the_public_data_loses_no_row(name, rows):
    assert len(load(Study(data=name))) == rows


def test_a_download_is_checked_cached_and_explained(tmp_path, monkeypatch):
    (tmp_path / "good").write_text("content")
    (tmp_path / "bad").write_text("tampered")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.delenv("FLDP_AUDIT_DATA", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(downloads.pooch, "os_cache", lambda _: tmp_path / "cache")
    monkeypatch.setattr(downloads, "_SOURCES", {"set": f"http://127.0.0.1:{server.server_port}/"})
    monkeypatch.setattr(
        downloads,
        "CHECKSUMS",
        dict.fromkeys(["set/good", "set/bad", "set/gone"], hashlib.sha256(b"content").hexdigest()),
    )
    try:
        assert downloads.fetch("set/good").read_text() == "content"
        with pytest.raises(Failure, match="checksum is wrong"):
            downloads.fetch("set/bad")
        with pytest.raises(Failure, match=r"by hand and save it as .*cache.set.gone"):
            downloads.fetch("set/gone")
    finally:
        server.shutdown()
        server.server_close()
    assert downloads.fetch("set/good").read_text() == "content"

    monkeypatch.setenv("FLDP_AUDIT_DATA", str(tmp_path / "cache"))
    (tmp_path / "cache/set/good").write_text("edited")
    with pytest.raises(Refusal, match="has changed"):
        downloads.fetch("set/good")


def test_survival_arrays_with_test_rows_are_refused_for_the_events_that_those_lack():
    x, times = np.random.default_rng(0).random((40, 3)), np.arange(1.0, 41)
    data = {"x": x, "y": times, "event": times > 9, "x_test": x, "y_test": times}
    with pytest.raises(Refusal, match="x_test have no event"):
        check(data=data, task="survival", epsilon=3)
