import csv
import json
import os
import random
from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
from click.testing import CliRunner

from fldp_audit.cli import main

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_keys(monkeypatch):
    """The product has no way to seed its noise, so the tests replace the source of its keys."""
    from fldp_audit.engine import randomness

    monkeypatch.setattr(randomness, "os", SimpleNamespace(urandom=random.Random(0).randbytes))


@pytest.fixture(autouse=True)
def seeded_attackers(monkeypatch):
    """The coins of referees and attackers, which the product leaves unseeded."""
    seeds, generator = random.Random(1), np.random.default_rng
    monkeypatch.setattr(
        np.random,
        "default_rng",
        lambda seed=None: generator(seeds.getrandbits(64) if seed is None else seed),
    )


@pytest.fixture(scope="session")
def cli():
    """Runs a command. With --json, `.values` is what it wrote."""

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        result.values = json.loads(result.stdout) if "--json" in arguments else None
        return result

    return invoke


@pytest.fixture(scope="session")
def clinic():
    """A header and made-up rows: 3 sites, and 200 patients with 3 rows each at one site."""
    generator = np.random.default_rng(0)
    rows = []
    for index in range(600):
        age, dose, smoker = (
            generator.integers(20, 90),
            generator.uniform(0.5, 9.5),
            generator.random() < 0.4,
        )
        ill = age / 20 + 2 * smoker + generator.normal(0, 0.5) > 3.6
        visit = f"2024-{generator.integers(1, 13):02}-{generator.integers(1, 29):02}"
        ward = generator.choice(["Heart", "Lung", "Stroke"])
        site = ["North", "South", "West"][index // 3 % 3]
        answers = ["yes" if each else "no" for each in (smoker, ill)]
        rows.append([f"P{index // 3:04}", site, str(age), f"{dose:.2f}", ward, visit, *answers])
    return ["patient", "site", "age", "dose", "ward", "visit", "smoker", "ill"], rows


@pytest.fixture(scope="session")
def write_csv():
    def write(path, header, rows, **dialect):
        with path.open("w", newline="", encoding=dialect.pop("encoding", "utf-8")) as file:
            csv.writer(file, **dialect).writerows([header, *rows])
        return path

    return write


@pytest.fixture
def clinic_options(tmp_path, clinic, write_csv):
    path = write_csv(tmp_path / "clinic.csv", *clinic)
    return {"data": str(path), "label": "ill", "client_column": "site", "drop": ("patient",)}


@pytest.fixture
def public_data():
    if not os.environ.get("FLDP_AUDIT_DATA"):
        pytest.skip("FLDP_AUDIT_DATA does not name a folder with the public data sets")
