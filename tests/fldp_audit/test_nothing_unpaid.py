"""With every paid release held fixed, no change to a unit changes a byte that may be published."""

import random
import tempfile
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.api import training
from fldp_audit.auditing import judging, referee
from fldp_audit.auditing.one_run import OneRun
from fldp_audit.data import agreement
from fldp_audit.engine import randomness
from fldp_audit.engine.threads import on_one_core
from fldp_audit.presentation import plotting
from fldp_audit.reporting import report, writing
from fldp_audit.sites.site import Site
from fldp_audit.witness.witness import Witness

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")

CELLS = [
    (trust, unit)
    for trust in ("local", "distributed", "central")
    for unit in ("record", "person", "client")
]
ROWS = 360
DRAW = plotting.image_of
PLAUSIBLE = {
    "age": st.sampled_from(["", "-3", "1e30", "0.001"]) | st.integers(0, 200).map(str),
    "ward": st.sampled_from(["Heart", "Lung", "Secret ward", "", "12", "yes"]),
    "visit": st.sampled_from(["25/12/1890", "01/02/2024", ""]),
    "smoker": st.sampled_from(["yes", "no", "", "TRUE"]),
    "ill": st.sampled_from(["well", "ill", "ILL"]),
}
ODD = st.sampled_from(["refused", "rare", "12/25/2024", "1,234", "7"])


def table():
    """A sixth of the patients are at two sites. Each clinic, for whole clients, has three rows."""
    draw, index = np.random.default_rng(0), np.arange(ROWS)
    travels = (index < ROWS / 6) & (index % 3 == 0)
    return pd.DataFrame(
        {
            "patient": [f"P{each // 3:03}" for each in index],
            "site": np.array(["North", "South", "West"])[(index // 3 + travels) % 3],
            "age": draw.integers(20, 90, ROWS).astype(str),
            "ward": draw.choice(["Heart", "Lung"], ROWS),
            "visit": [f"{day:02}/03/2024" for day in draw.integers(1, 29, ROWS)],
            "smoker": draw.choice(["yes", "no"], ROWS),
            "ill": draw.choice(["well", "ill"], ROWS),
        }
    )


def as_numbers(figure, kind="png"):
    """What a figure plots, without the time that it takes to draw it."""
    lines = [each.get_xydata().tolist() for axes in figure.axes for each in axes.lines]
    bars = [each.get_width() for axes in figure.axes for each in axes.patches]
    return repr((lines, bars)).encode()


class Clock(datetime):
    @classmethod
    def now(cls, zone):
        return datetime(2027, 1, 1, tzinfo=UTC)


def publish(frame, trust, unit, releases, *, in_full=False, **options):
    """All that may be published of a run. Requests are recorded in `releases`, or replayed from it."""
    keys, honest = random.Random(), Site.answer

    def answer(site, request):
        own, key = honest(site, request), (request.purpose, request.number)
        digest, release = releases.setdefault(key, (request.digest(), own))
        assert (digest, release.events) == (request.digest(), own.events)
        keys.seed(repr(key))  # a trusted server's noise is part of the release
        return release

    roles = {
        "record": {"client_column": "site", "drop": "patient"},
        "person": {"client_column": "site", "person_column": "patient"},
        "client": {"client_column": "patient", "drop": "site"},
    }
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory() as home,
        on_one_core(),
    ):
        patch.setattr(Site, "answer", answer)
        patch.setattr(Witness, "_report", lambda *_, **__: None)  # its verdict is paid for, too
        patch.setattr(referee, "_SECONDS", 0.03)
        patch.setattr(referee, "_FRACTION_OF_TRAINING", 0)
        patch.setattr(randomness, "os", SimpleNamespace(urandom=keys.randbytes))
        patch.setattr(training, "uuid4", lambda: SimpleNamespace(hex="0"))
        patch.setattr(training, "date", SimpleNamespace(today=Clock.now(UTC).date))
        patch.setattr(report, "datetime", Clock)
        patch.setattr(plotting, "image_of", DRAW if in_full else as_numbers)
        if not in_full:  # these are slow, and alike in every cell
            patch.setattr(OneRun, "is_requested", (trust, unit) == ("distributed", "person"))
            patch.setattr(judging, "_shortfall", lambda *_: None)
            patch.setattr(writing, "_confidential", lambda public, _: public)
        out = Path(home, "run")
        try:
            fldp_audit.run(
                data=frame,
                trust=trust,
                unit=unit,
                epsilon=20,
                rounds=2,
                attack=["canary", "loss", "property"],
                observer="client" if trust == "central" else "server",
                out=out,
                **{"label": "ill"} | roles[unit] | options,
            )
        except Refusal:
            assert not out.exists()
            return None
        fldp_audit.write_report(out, format="json")
        paths = [*out.glob("*.*"), *out.glob("shared/**/*")]
        return {str(path.relative_to(out)): path.read_bytes() for path in paths}


@cache
def original(trust, unit):
    releases = {}
    published = publish(table(), trust, unit, releases)
    assert {purpose for purpose, _ in releases} == {"preprocessing", "training", "evaluation"}
    return published, releases


@st.composite
def neighbours(draw, unit):
    """Several units get other values and, unless they are rows, other numbers of rows."""
    frame = table()
    for row in draw(st.lists(st.integers(0, ROWS - 1), min_size=3, max_size=9)):
        rows = [row] if unit == "record" else frame.index[frame.patient == table().patient[row]]
        for column in draw(st.sets(st.sampled_from(sorted(PLAUSIBLE)), min_size=1).map(sorted)):
            frame.loc[rows, column] = draw(PLAUSIBLE[column])
        frame.loc[rows, "ill"] = ["ill" if each == "well" else "well" for each in frame.ill[rows]]
        if unit != "record":  # every place keeps a row, wherever in the file
            places = frame.loc[rows].drop_duplicates("site")
            copies = [places[::-1]] * draw(st.integers(1, 12))
            frame = pd.concat([*copies, frame.drop(rows)], ignore_index=True)
    return frame


def differences(one, other):
    return [name for name in one.keys() | other.keys() if one.get(name) != other.get(name)]


@pytest.mark.parametrize(("trust", "unit"), CELLS)
@settings(max_examples=2, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_other_values_change_nothing(trust, unit, data):
    published, releases = original(trust, unit)
    assert differences(publish(data.draw(neighbours(unit)), trust, unit, releases), published) == []


@pytest.mark.parametrize("unit", ["record", "person", "client"])
@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@example(row=5, column="ward", text="rare")  # most of the others are refused
@given(row=st.integers(0, ROWS - 1), column=st.sampled_from(sorted(PLAUSIBLE)), text=ODD)
def test_an_odd_cell_changes_nothing_or_is_refused_before_the_run(unit, row, column, text):
    published, releases = original("local", unit)
    frame = table()
    frame.loc[row, column] = text
    again = publish(frame, "local", unit, releases)
    assert again or (column, text) != ("ward", "rare")
    assert differences(again or published, published) == []


@pytest.mark.parametrize(
    "options",
    [
        {"label": "age", "task": "regression", "group": "smoker", "text": "ward"},
        {"label": "age", "task": "survival", "event": "smoker", "group": "ward"},
    ],
)
def test_no_other_task_publishes_what_was_not_paid_for(options):
    releases, frame = {}, table()
    published = publish(frame, "local", "record", releases, **options)
    frame.loc[:7, ["age", "smoker", "ward"]] = "1e9", "yes", "Lung"
    assert differences(publish(frame, "local", "record", releases, **options), published) == []


def test_no_identifier_and_no_picture_depends_on_a_client():
    releases, frame = {}, table()
    published = publish(frame, "local", "client", releases, in_full=True)
    frame.loc[frame.patient == "P007", ["patient", "ill"]] = "Zed", "ill"
    assert differences(publish(frame, "local", "client", releases, in_full=True), published) == []
    assert not [name for name, content in published.items() if b'"P00' in content]
    assert len(published) == 9


@pytest.mark.parametrize("leak", ["size", "kind"])
def test_a_planted_leak_is_noticed(monkeypatch, leak):
    frame = pd.concat([table(), table()[:1]])
    if leak == "size":
        honest = agreement.ClientShape
        monkeypatch.setattr(
            agreement,
            "_clients",
            lambda own, _: tuple(
                honest(f"c{k}:{len(r)}", 1, 1) for k, r in enumerate(own.split.members)
            ),
        )
    else:
        monkeypatch.setattr(agreement.Evidence, "suffices", lambda *_: True)
        frame.iloc[-1, frame.columns.get_loc("smoker")] = "refused"
    releases = {}
    published = publish(table(), "local", "client", releases)
    with pytest.raises(AssertionError):
        assert differences(publish(frame, "local", "client", releases), published) == []
