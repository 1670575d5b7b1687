import csv
import gc
import io
import json
import os
import random
import sqlite3
from copy import deepcopy
from functools import cache, partial
from importlib.metadata import entry_points
from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from fldp_audit.accountants import PrvAccountant, TradeOff
from fldp_audit.accountants.composition import AdvancedComposition, BasicComposition
from fldp_audit.accountants.losses import FiniteLoss
from fldp_audit.accountants.rdp import RenyiAccountant
from fldp_audit.cli import main

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    """Python's default looks for garbage after every 700 new objects."""
    gc.set_threshold(50_000)


def pytest_collection_finish():
    """Otherwise each full collection of garbage walks through all that was imported."""
    gc.freeze()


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


def as_key(value):
    """Equal only for arguments that are equal in every field."""
    if isinstance(value, list | tuple):
        return tuple(map(as_key, value))
    if isinstance(value, BasicComposition | AdvancedComposition | RenyiAccountant | FiniteLoss):
        return type(value), as_key(sorted(vars(value).items()))
    return value.tobytes() if isinstance(value, np.ndarray) else value


def remembering(function):
    answers = {}

    def answer(*arguments, **keywords):
        if (key := as_key([arguments, *keywords.items()])) not in answers:
            answers[key] = function(*arguments, **keywords)
        return answers[key]

    return answer


@pytest.fixture(scope="session", autouse=True)
def remembered_accounting():
    """Tests ask the stateless accountants the same things often, so each answer is worked out once.

    A fault that is planted below these methods may thus go unseen. It yields their originals.
    """
    from fldp_audit.accountants.microsoft import MicrosoftAccountant  # slow to import

    accountants = [PrvAccountant, MicrosoftAccountant, RenyiAccountant]
    accountants += [BasicComposition, AdvancedComposition]
    originals = [(TradeOff, "of_losses", vars(TradeOff)["of_losses"])]
    originals += [(each, "bracket", each.bracket) for each in accountants]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TradeOff, "of_losses", staticmethod(remembering(TradeOff.of_losses)))
        for each in accountants:
            patch.setattr(each, "bracket", remembering(each.bracket))
        yield originals


@pytest.fixture(scope="session", autouse=True)
def remembered_packages():
    """Nothing is installed while the tests run, and two data sets are unpacked from text."""
    from sklearn import datasets

    with pytest.MonkeyPatch.context() as patch:
        for package in "accountants", "attacks":
            patch.setattr(f"fldp_audit.{package}.registry.entry_points", cache(entry_points))
        for name in "load_breast_cancer", "load_digits":
            load = cache(getattr(datasets, name))
            patch.setattr(datasets, name, lambda load=load, **how: deepcopy(load(**how)))
        yield


class UnsyncedDatabase(sqlite3.Connection):
    def execute(self, statement, *values):
        return super().execute(
            statement.replace("synchronous = FULL", "synchronous = OFF"), *values
        )


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could tell the difference. Other processes still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # which also fails for a file that is not open
        patch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=UnsyncedDatabase))
        yield


@pytest.fixture(scope="session")
def vetted_trainers():
    return {}


@pytest.fixture
def vetted_once(vetted_trainers, monkeypatch):
    """A model of stock layers is vetted once, whatever its first weights. Not for tests of vetting."""
    from fldp_audit.engine import Trainer

    def trainer(model, *sizes, **settings):
        is_stock = all(type(each).__module__.startswith("torch.nn.") for each in model.modules())
        if not (is_stock and all(each.requires_grad for each in model.parameters())):
            return Trainer(model, *sizes, **settings)
        gradient = settings["output_gradient"]
        if (key := (repr(model), sizes, settings["engine"], gradient)) not in vetted_trainers:
            vetted_trainers[key] = Trainer(model, *sizes, **settings)
        made = vetted_trainers[key].with_loss(gradient)  # which has backends of its own
        made.model, made.made_up_labels = deepcopy(made.model), settings["made_up_labels"]
        made.model.load_state_dict(model.state_dict())
        return made

    monkeypatch.setattr("fldp_audit.models.architecture.Trainer", trainer)


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    """For the owner's intervals around exact scores, which every training works out."""
    monkeypatch.setattr("fldp_audit.scoring.exact._RESAMPLES", 10)


@cache
def blank_image(size):
    Image.new("1", size).save(image := io.BytesIO(), "png")
    return image.getvalue()


@pytest.fixture
def undrawn(monkeypatch):
    """A report's figures are plotted, and then replaced by blank images of about their size."""
    from fldp_audit.presentation import plotting

    def image_of(figure, *kind, draw=plotting.image_of):
        size = tuple(round(170 * inches) for inches in figure.get_size_inches())
        return draw(figure, *kind) if kind else blank_image(size)

    monkeypatch.setattr(plotting, "image_of", image_of)


@pytest.fixture(scope="session")
def coarsen():
    """Cuts short the searches that only sharpen a figure. All that is stated stays true."""
    from fldp_audit.accountants.microsoft import MicrosoftAccountant

    def half_or_nothing(is_caught, *_):
        return 0.5 if is_caught(0.5) else None

    def apply(patch):
        patch.setattr("fldp_audit.reporting.analysis._POINTS_ON_A_CURVE", 2)
        patch.setattr("fldp_audit.auditing.judging.detectable_shortfall", half_or_nothing)
        patch.setattr("fldp_audit.surveys.mechanisms.Mechanism.audit_trials", 5000)
        patch.setattr(MicrosoftAccountant.__init__, "__defaults__", (0.01, 100_000))

    return apply


@pytest.fixture
def coarse(coarsen, monkeypatch):
    coarsen(monkeypatch)


@pytest.fixture
def audit_work(monkeypatch):
    """Sets an audit's seconds of work. Unlike --audit-seconds, that sets no deadline on the clock."""
    return lambda seconds: monkeypatch.setattr("fldp_audit.auditing.referee._SECONDS", seconds)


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
