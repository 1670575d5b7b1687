"""Dealing rows to clients, and estimating ranges without leaking."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fldp_audit import Refusal, Study
from fldp_audit.common import serial
from fldp_audit.data import estimation
from fldp_audit.data.encoding import encode
from fldp_audit.data.loading import load
from fldp_audit.data.split import split
from fldp_audit.federation.setup import Setup


def dealt(**options):
    study = Study(**options)
    dataset = load(study)
    return dataset, split(dataset, study)


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
def test_every_row_is_either_trained_on_or_held_out(partition):
    _, parts = dealt(data="digits", clients=7, partition=partition)
    assert sorted(np.concatenate([*parts.members, parts.test])) == list(range(1797))
    assert len(parts.test) == 359
    assert all((parts.client_of[rows] == client).all() for client, rows in enumerate(parts.members))
    assert (np.ptp([len(rows) for rows in parts.members]) <= 1) == (partition == "iid")


def test_the_seed_and_the_cap():
    first, again, other = (
        dealt(data="digits", seed=seed, max_records=500)[1] for seed in (1, 1, 2)
    )
    assert first.fingerprint() == again.fingerprint() != other.fingerprint()
    assert sum(map(len, first.members)) == 500


def test_sites_and_people_stay_whole(clinic_options):
    dataset, parts = dealt(**clinic_options, clients=2, person_column="patient")
    assert all(len(set(parts.client_of[dataset.sites.codes == site])) == 1 for site in range(3))
    assert not set(dataset.people.codes[parts.test]) & set(
        dataset.people.codes[np.concatenate(parts.members)]
    )
    with pytest.raises(Refusal, match="3 sites"):
        dealt(**clinic_options, clients=4)


def test_columns_of_any_scale_end_up_standardised():
    random = np.random.default_rng(0)
    scales = {"tiny": (1e-4, 3e-5), "year": (2019, 40), "debt": (-5e6, 2e6), "centred": (0, 9)}
    frame = pd.DataFrame(
        {name: random.normal(*scale, 3000) for name, scale in scales.items()}
        | {"label": np.arange(3000) % 2}
    )
    setup = Setup(Study(data=frame, epsilon=3, clients=3))
    features = encode(setup.dataset, setup.preprocess(setup.plan()))
    assert np.abs(features.mean(axis=0)).max() < 0.4
    assert 0.6 < features.std(axis=0).min() < features.std(axis=0).max() < 1.4


def releases(setup, monkeypatch):
    """What preprocessing reads from the rows, in units of its noise, and the codes."""
    seen, release = [], estimation._Histograms.release

    def spy(histograms, bins, size):
        seen.append(np.bincount(bins, histograms.weights, size) / histograms.deviation)
        return release(histograms, bins, size)

    monkeypatch.setattr(estimation._Histograms, "release", spy)
    codes = setup.preprocess(setup.plan())
    monkeypatch.setattr(estimation._Histograms, "release", release)
    return seen, codes


@pytest.mark.parametrize("person_column", [None, "patient"])
def test_one_unit_moves_the_histograms_by_no_more_than_the_ledger_pays_for(
    clinic_options, monkeypatch, person_column
):
    setup = Setup(Study(**clinic_options, person_column=person_column, epsilon=30, trust="central"))
    event, weights = setup.plan().preprocessing, setup._row_weights()
    owners = (
        setup.dataset.people.codes[setup.training_rows] if person_column else setup.training_rows
    )
    monkeypatch.setattr(setup, "_row_weights", lambda: weights * (owners == owners[0]))
    monkeypatch.setattr(
        estimation, "_rough_range", lambda *_: (0.0, 1.0)
    )  # so that every pass is made
    seen, _ = releases(setup, monkeypatch)
    spent = sum(np.square(counts).sum() for counts in seen)
    assert 0.3 < spent / (event.steps / event.noise_multiplier**2) <= 1 + 1e-9


def test_an_outlier_or_a_rare_category_leaves_no_trace(
    tmp_path, clinic, clinic_options, write_csv, monkeypatch
):
    header, rows = clinic
    odd = [[*row[:2], "987654321", row[3], "Secret ward", *row[5:]] for row in rows[:1]] + rows[1:]
    setup = Setup(
        Study(**clinic_options | {"data": write_csv(tmp_path / "odd.csv", header, odd)}, epsilon=8)
    )
    assert 0 in setup.training_rows
    codes = {code.name: code for code in releases(setup, monkeypatch)[1]}
    assert codes["age"].range[1] < 200
    assert "secret" not in serial.dumps(codes).lower()
    assert "heart" not in serial.dumps(codes).lower()


def test_public_facts_cost_nothing(clinic_options):
    facts = {
        "age": {"range": [0, 100]},
        "dose": {"range": [0, 10]},
        "visit": {"range": ["2024-01-01", "2025-01-01"]},
        "ward": {"categories": ["heart", "lung", "stroke"]},
    }
    study = Study.of(clinic_options | {"epsilon": 3, "columns": facts})
    known, unknown = Setup(study).plan(), Setup(replace(study, columns={})).plan()
    assert known.preprocessing is None
    assert (
        known.clients[0].noise_multiplier
        < unknown.clients[0].noise_multiplier
        < 1.2 * known.clients[0].noise_multiplier
    )


def test_public_sizes_do_not_follow_private_values():
    def sizes(labels, people, **options):
        frame = pd.DataFrame({"x": 0.5, "label": labels, "person": people})
        return Setup(Study(data=frame, clients=4, person_column="person", **options)).shape.units

    labels, people = np.arange(400) % 3, np.arange(400) // 2
    assert sizes(labels, people, partition="dirichlet") == sizes(
        np.sort(labels), people, partition="dirichlet"
    )
    assert sizes(labels, people, max_records=100) == sizes(
        np.r_[labels, [0] * 50], np.r_[people, [7] * 50], max_records=100
    )
    with pytest.raises(Refusal, match="Only one person has the class '9'"):
        sizes(np.r_[9, 9, labels[2:]], people)


def test_a_test_set_joins_nobodys_rows():
    x, y = np.zeros((60, 2, 2)), np.arange(60) % 2
    setup = Setup(
        Study(data={"x": x, "y": y, "person": np.arange(60) // 2, "x_test": x, "y_test": y})
    )
    assert setup.records(()).rows_of(np.concatenate(setup.holdings))[0].max() < 60
