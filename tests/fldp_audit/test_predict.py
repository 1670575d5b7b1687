"""A released model is used on raw rows, with nothing but `shared/`."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file
from sklearn.base import clone, is_classifier
from sklearn.inspection import permutation_importance
from sklearn.metrics import get_scorer
from sklearn.utils.validation import check_is_fitted

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.data.embedding import Embedded

pytestmark = pytest.mark.usefixtures("undrawn", "vetted_once")

ROLES = {"label": "ill", "client_column": "site", "drop": "patient"}


@pytest.fixture(scope="module")
def frame(clinic):
    table = pd.DataFrame(clinic[1], columns=clinic[0]).astype({"age": int, "dose": float})
    table["ill"], table["sex"] = table["ill"].str.title(), np.resize(["F", "M", "M"], len(table))
    return table.assign(dose=table["dose"].mask(table.index % 4 == 0))


@pytest.fixture(scope="module")
def run(frame, tmp_path_factory):
    facts = {"sex": {"categories": ["F", "M"]}, "age": {"missing_values": [999]}}
    out = tmp_path_factory.mktemp("runs") / "run"
    return fldp_audit.train(data=frame, epsilon=30, knots=2, columns=facts, out=out, **ROLES)


def test_a_copy_of_shared_predicts_each_row_in_order(tmp_path, cli, frame, run):
    copy, out = shutil.copytree(run.folder / "shared", tmp_path / "copy"), tmp_path / "out.csv"
    new = frame.drop(columns=["ill", "site", "patient"]).iloc[::-1, ::-1].rename(columns=str.upper)
    new.assign(other="x").to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    cli("predict", copy, "--data", tmp_path / "new.csv", "--out", out)
    found = pd.read_csv(out)[::-1]
    assert list(found) == ["prediction", "probability_No", "probability_Yes"]
    np.testing.assert_allclose(found.iloc[:, 1:], run.estimator.predict_proba(frame), atol=1e-6)
    assert (found["prediction"].to_numpy() == frame["ill"]).mean() > 0.85

    for target, message in (
        (tmp_path / "new.csv", "holds no predictions"),
        (run.folder / "shared/a.csv", "published"),
    ):
        assert (
            message
            in cli(
                "predict", copy, "--data", tmp_path / "new.csv", "--out", target, status=2
            ).stderr
        )
    cli("predict", copy, "--data", tmp_path / "new.csv", "--out", out)


def test_a_row_is_scored_alike_alone_and_with_odd_values(frame, run, caplog):
    def risk(rows):
        return fldp_audit.predict(run.folder, rows)["probability_Yes"]

    assert risk(frame[:1])[0] == pytest.approx(risk(frame)[0], abs=1e-6)
    first = frame.iloc[0].to_dict()
    odd = [
        first | {"age": 999, "sex": "X"},
        first | {"age": None, "sex": None},
        dict.fromkeys(first),
    ]
    found = risk(pd.DataFrame(odd))
    assert (len(found), found[0]) == (3, pytest.approx(found[1], abs=1e-6))
    assert "1 row had no value that the model uses" in caplog.text
    assert "sex: A value that the model does not know" in caplog.text
    with pytest.raises(Refusal, match="lacks: age"):
        risk(frame.drop(columns="age"))


def test_categories_that_are_spelled_anew_are_pointed_out(frame, caplog):
    run = fldp_audit.train(data=frame, epsilon=30, rounds=1, **ROLES)
    run.predict(frame)
    assert "was common in training" not in caplog.text
    run.predict(frame.replace({"sex": {"F": "female", "M": "male"}}))
    assert "sex: None of its values was common in training" in caplog.text


def test_it_is_a_fitted_scikit_learn_estimator(frame, run):
    estimator = clone(fldp_audit.load_estimator(run.folder))
    check_is_fitted(estimator)
    assert (is_classifier(estimator), estimator.classes_.tolist()) == (True, ["No", "Yes"])
    assert get_scorer("roc_auc")(estimator, frame, frame["ill"]) > 0.9
    rows = frame[list(estimator.feature_names_in_)]
    importance = permutation_importance(estimator, rows, frame["ill"], n_repeats=1, random_state=0)
    assert set(rows.columns[np.argsort(importance.importances_mean)[-2:]]) == {"age", "smoker"}
    with pytest.raises(Refusal, match="is fitted"):
        estimator.fit(frame, frame["ill"])


def test_the_coefficients_add_up_to_the_log_odds(frame, run):
    terms = pd.DataFrame(run.estimator.coefficients()).set_index(["column", "term"])["value"]
    row = frame.iloc[[1]].assign(
        age=50, dose=np.nan, visit=None, smoker="yes", ward="Lung", sex="F"
    )
    total = terms["(intercept)", ""] + terms["dose", "missing"] + terms["visit", "missing"]
    total += terms["smoker", "yes"] + terms["ward", "Lung"] + terms["sex", "F"]
    ends = [[float(e) for e in t.split("from ")[1].split(" to ")] for t in terms["age"].index[:-1]]
    ends[0][0] = 0
    total += sum(
        slope * (np.clip(50, *e) - e[0]) for slope, e in zip(terms["age"], ends, strict=False)
    )
    assert total == pytest.approx(run.estimator.decision_function(row)[0], abs=0.01)

    public = fldp_audit.load_estimator(run.folder)
    assert "Lung" not in str(public.coefficients()) + (
        run.folder / "shared/model-card.md"
    ).read_text("utf-8")
    assert public.coefficients(frame) == run.estimator.coefficients()


def by_the_documented_rules(shared, row):
    """What docs/model.md and the model card say, with NumPy alone."""
    outcome, inputs = json.loads((shared / "training.json").read_text("utf-8")), []
    for code in outcome["codes"]:
        value = row[code["name"]]
        if code["kind"] == "yes/no":
            inputs.append(1 if value == "yes" else -1)
        elif code["categories"]:
            inputs += [value == each for each in (*code["categories"], None)]
        elif code["kind"] == "category":
            found = (
                int.from_bytes(hashlib.blake2b(value.lower().encode(), digest_size=4).digest())
                % 4096
            )
            common, shared_inputs = code["buckets"], code["shared_slots"]
            place = common.index(found) if found in common else len(common) + found % shared_inputs
            inputs += list(np.arange(len(common) + shared_inputs) == place)
        else:
            x = np.datetime64(value).astype(float) if code["kind"] == "date" else value
            low, high = code["range"]
            z = np.nan_to_num(5 * (x - (low + high) / 2) / (high - low))
            cut, knots = np.clip(z, -2.5, 2.5), np.linspace(-2.5, 2.5, code["knots"])
            inputs.append(cut + np.sign(z) * min(np.log1p(abs(z - cut)), 1.5))
            inputs += [np.isnan(x)] * code["flags_missing"]
            inputs += list(np.maximum(1 - np.abs(cut - knots) / (knots[1] - knots[0]), 0))
    scaled = (np.array(inputs, float) - outcome["scaling"]["centre"]) * outcome["scaling"]["scale"]
    tensors = load_file(shared / "model.safetensors")
    return tensors["1.weight"] @ scaled + tensors["1.bias"]


def test_the_model_can_be_applied_without_us(frame, run):
    rows = frame[:12].assign(age=[150, 0, *frame["age"][2:12]])
    outputs = np.array(
        [by_the_documented_rules(run.folder / "shared", row) for _, row in rows.iterrows()]
    )
    np.testing.assert_allclose(
        outputs[:, 1] - outputs[:, 0], run.estimator.decision_function(rows), atol=1e-3
    )


def test_a_run_needs_no_folder_and_shows_as_text_in_a_notebook(frame):
    named = frame.replace({"site": {"North": "<b>$N$"}})
    page = fldp_audit.train(data=named, epsilon=3, rounds=2, **ROLES)._repr_html_()
    assert all(part in page for part in ("AUROC", "Trivial predictor", "ε = 3", "&lt;b&gt;<span>$"))


def test_a_class_that_looks_like_a_formula_stays_text(tmp_path, frame):
    run = fldp_audit.train(
        data=frame.replace({"ill": {"Yes": "=1+1", "No": "-"}}),
        classes=["-", "=1+1"],
        no_privacy=True,
        **ROLES,
    )
    fldp_audit.predict(run.folder, frame, out=tmp_path / "out.csv")
    assert set(pd.read_csv(tmp_path / "out.csv")["prediction"]) == {"-", "'=1+1"}


def test_free_text_is_hashed_once(frame, monkeypatch):
    words = np.random.default_rng(0).choice(
        ["seen", "today", "by", "the", "nurse", "again", "late"], (600, 6)
    )
    notes = [
        f"{' '.join(own)} {'fever' if ill == 'Yes' else 'fine'}"
        for own, ill in zip(words, frame["ill"], strict=True)
    ]
    table = frame[["ill", "dose"]].assign(note=notes)
    with pytest.raises(Refusal, match="--text"):
        fldp_audit.check(data=table, label="ill", keep="note", epsilon=8)
    calls, cached = [], Embedded._cached
    monkeypatch.setattr(Embedded, "_cached", lambda self: calls.append(1) or cached(self))
    run = fldp_audit.run(
        data=table, label="ill", text="note", epsilon=8, clients=2, rounds=20, attack="loss"
    )
    assert len(calls) == 1
    assert run.predict(
        [{"dose": 1, "note": each} for each in ("a FEVER, at night", "all fine")]
    ).tolist() == ["Yes", "No"]


def test_a_folder_of_images_by_site_and_class(tmp_path, cli):
    random = np.random.default_rng(0)
    for number in range(240):
        kind, stripes = number % 2, 255 * (np.arange(24) // 3 % 2) * np.ones((24, 1))
        pixels = (stripes.T if kind else stripes) / 2 + random.integers(0, 120, (24, 24))
        path = (
            tmp_path
            / "scans"
            / ["North", "South"][number // 2 % 2]
            / ["Upright", "Flat"][kind]
            / f"{number:03}.png"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    options = "--data", tmp_path / "scans", "--epsilon", 8, "--rounds", 10, "--json", "--out"
    trained = cli("train", *options, tmp_path / "run").values
    assert (trained["accuracy"], [each["name"] for each in trained["metrics_by"]]) == (
        1,
        ["North", "South"],
    )
    cli("train", "--resume", "--out", tmp_path / "run")
    found = fldp_audit.predict(tmp_path / "run", tmp_path / "scans/South")
    assert [name.split("/")[0] for name in found["file"]] == found["prediction"].tolist()

    cli("train", *options, tmp_path / "raw", "--model", "small-cnn")
    scaling = json.loads((tmp_path / "raw/shared/training.json").read_text())["scaling"]
    assert scaling["centre"][0] == pytest.approx(0.48, abs=0.1)  # their own mean, and not MNIST's

    # The files are listed by class, so a split by the seed alone would move with one image's class.
    first, second = (
        json.loads((tmp_path / e / "private/study.json").read_text()) for e in ("run", "raw")
    )
    assert first["split_fingerprint"] != second["split_fingerprint"]
    path.with_name("Jane.png").touch()
    cli("train", *options, tmp_path / "less", "--ignore-file", "Jane.png")
    assert "Jane" not in (tmp_path / "less/shared/run.json").read_text()
    path.with_name("Jane.png").unlink()

    Image.new("RGB", (9, 9), "red").save(path)
    assert "--image-colour" in cli("check", *options[:4], status=2).stderr
