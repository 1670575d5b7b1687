"""The one door out of a site. Each test of a noise's size allows six standard errors."""

import shutil
import sqlite3
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fldp_audit
from fldp_audit import Refusal, Study
from fldp_audit.accountants import Gaussian, Laplace, RandomisedResponse, SampledGaussian
from fldp_audit.api.simulation import Simulation
from fldp_audit.federation.binning import Buckets, Magnitudes
from fldp_audit.federation.coordinator import Coordinator
from fldp_audit.federation.messages import EvaluationRequest, HistogramRequest, TrainingRequest
from fldp_audit.federation.server import Server
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.mechanisms import NoisyCounts
from fldp_audit.sites.site import RequestRefused, Site
from fldp_audit.store.journal import JOURNAL_FILE, Journal


@pytest.fixture
def federation(tmp_path, clinic):
    """A simulation and its plan, with a way to open sites, each on a ledger of its own."""
    with ExitStack() as stack:

        class Federation:
            def __init__(self, frame=None, **options):
                frame = pd.DataFrame(clinic[1], columns=clinic[0]) if frame is None else frame
                roles = {"label": "ill", "client_column": "site", "drop": "patient"}
                study = Study(**{"data": frame, "epsilon": 3, "rounds": 3} | roles | options)
                self.simulation = Simulation.prepare(study)
                self.plan, self.encoding = self.simulation.plan(), self.simulation.schema.encoding
                self.weights = self.simulation.architecture.initial_weights(self.encoding).numpy()

            def journal(self):
                folder = tmp_path / str(len(list(tmp_path.iterdir())))
                folder.mkdir()
                Journal.create(folder)
                return stack.enter_context(Journal.opened(folder))

            def site(self, clients=None, journal=None):
                own = self.simulation
                clients = self.plan.everyone if clients is None else clients
                return Site(
                    self.plan, clients, own.holdings, own.architecture, journal or self.journal()
                )

            def round(self, number, shift=0):
                return TrainingRequest(number, self.encoding, self.weights + shift)

        yield Federation


def test_the_charge_is_on_disk_when_the_release_leaves_and_a_retry_is_free(federation, tmp_path):
    own = federation()
    site = own.site()
    first = site.answer(own.round(0))
    after_a_crash = shutil.copytree(tmp_path / "0", tmp_path / "copy")
    with Journal.opened(after_a_crash) as journal:
        paid = Counter({(k, "training", event): 1 for k, event in first.events.items()})
        assert journal.totals() == paid
        for same in site, own.site(journal=journal):
            again = same.answer(own.round(0))
            assert (again.values.tolist(), again.events) == (first.values.tolist(), first.events)
        assert journal.totals() == paid
    assert len(paid) == 3


def test_what_the_plan_does_not_pay_for_is_refused_and_costs_nothing(federation):
    own = federation()
    site = own.site(journal=(journal := own.journal()))
    site.answer(own.round(0))
    site.answer(own.round(1))
    paid = journal.totals()
    for request in (
        own.round(1, shift=1e-3),
        own.round(0),
        own.round(3),
        own.round(-1),
        HistogramRequest(4, ()),
        EvaluationRequest(1, own.encoding, own.weights),
    ):
        with pytest.raises(RequestRefused):
            site.answer(request)
    assert journal.totals() == paid


def test_a_round_with_too_many_dropouts_is_refused(federation):
    own = federation(trust="distributed", dropout_rate=0.5, rounds=10)
    lost = next(index for index in range(10) if not own.plan.is_released(index))
    with pytest.raises(RequestRefused):
        own.site().answer(own.round(lost))


def test_the_ledger_is_append_only_and_events_keep_their_type(tmp_path):
    events = [Gaussian(2.0), Laplace(2.0), RandomisedResponse(2.0), SampledGaussian(0.5, 2.0)]
    Journal.create(tmp_path)
    with Journal.opened(tmp_path) as journal:
        journal.charge(("training", 0), b"", dict(enumerate(events)), np.zeros(1))
    with Journal.opened(tmp_path) as journal:
        assert [event for *_, event in journal.totals()] == events
    with closing(sqlite3.connect(tmp_path / JOURNAL_FILE)) as base:
        for change in "DELETE FROM charges", "UPDATE events SET client = 9":
            with pytest.raises(sqlite3.IntegrityError, match="append-only"):
                base.execute(change)


def conduct(own, sites):
    runtime = lambda request: [site.answer(request) for site in sites]  # noqa: E731
    coordinator = Coordinator(own.plan, own.simulation.schema, runtime, own.journal())
    encoding = coordinator.preprocess()
    *_, last = coordinator.train(encoding, own.simulation.architecture.initial_weights(encoding))
    return encoding, last.after, coordinator.evaluate(encoding, last.after)


def test_a_crash_never_shows_the_sites_a_second_draw_of_the_servers_noise(federation, tmp_path):
    own, seen = federation(trust="central"), set()
    Journal.create(tmp_path)

    def crash_in_round_two(site, request):
        if isinstance(request, TrainingRequest) and request.number == 1:
            seen.add((request.encoding, request.weights.tobytes()))
            raise KeyboardInterrupt
        return [site.answer(request)]

    def go_on(journal):
        runtime = partial(crash_in_round_two, own.site(journal=journal))
        coordinator = Coordinator(own.plan, own.simulation.schema, runtime, journal)
        encoding = coordinator.preprocess()
        list(coordinator.train(encoding, own.simulation.architecture.initial_weights(encoding)))

    for _ in range(3):
        with pytest.raises(KeyboardInterrupt), Journal.opened(tmp_path) as journal:
            go_on(journal)
    assert len(seen) == 1


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_a_whole_clients_update_leaves_with_its_noise(federation, trust):
    own = federation(unit="client", trust=trust, rounds=60)
    site = own.site([0])
    sent = np.stack([site.answer(own.round(number)).values for number in range(60)])
    planned = own.plan.update_noise_stds[0] * own.plan.client_weights[0]
    assert sent.std() == pytest.approx(planned, rel=6 / (2 * sent.size) ** 0.5)


def test_sites_apart_give_what_the_stack_gives_and_pay_only_their_own(federation):
    own = federation(epsilon=None, no_privacy=True, clients_per_round=2)
    journals = [own.journal() for _ in range(3)]
    apart = conduct(own, [own.site([k], journal) for k, journal in enumerate(journals)])
    stacked = conduct(own, [own.site()])
    assert apart[0] == stacked[0]
    np.testing.assert_allclose(apart[2], stacked[2], atol=1e-4)
    torch.testing.assert_close(apart[1], stacked[1])
    assert [{k for k, *_ in journal.totals()} for journal in journals] == [{0}, {1}, {2}]
    together = sum((journal.totals() for journal in journals), Counter())
    assert Ledger.of(own.plan, together) == Ledger.forecast(own.plan)


@pytest.mark.parametrize(
    ("trust", "factor"), [("local", 3**0.5), ("distributed", 1.5**0.5), ("central", 1)]
)
def test_counts_get_the_noise_that_the_ledger_counts(federation, trust, factor):
    own = federation(trust=trust)
    own.plan = replace(
        own.plan, preprocessing=NoisyCounts(50, 1), evaluation=NoisyCounts(70, 200), detail=None
    )
    site, server = own.site(), Server(own.plan)
    release = site.answer(HistogramRequest(0, (Buckets("ward"),) * 4))
    noisy = server.pool(own.plan.preprocessing, release.values, 4)
    assert release.events[0] == Gaussian(50)
    assert noisy.std() == pytest.approx(50 * 2 * factor, rel=0.035)
    asked = (EvaluationRequest(number, own.encoding, own.weights) for number in range(200))
    tallies = [server.pool(own.plan.evaluation, site.answer(each).values, 1) for each in asked]
    assert np.std(tallies - np.mean(tallies, axis=0)) == pytest.approx(70 * factor, rel=0.22)


@pytest.mark.parametrize("unit", ["record", "person", "client"])
def test_one_unit_moves_each_histogram_and_the_tallies_by_at_most_one(federation, clinic, unit):
    frame = pd.DataFrame(clinic[1], columns=clinic[0]).assign(age="30", ill="no")
    frame["site"] = ["North", "South", "South"] * 200  # everyone is at two sites
    people = {"person_column": "patient"} if unit == "person" else {}

    def counts(data):
        own = federation(data, unit=unit, classes=["no", "yes"], **people)
        own.plan = replace(
            own.plan, preprocessing=NoisyCounts(0), evaluation=NoisyCounts(0), detail=None
        )
        site = own.site()
        asked = (
            HistogramRequest(0, (Magnitudes("age"),)),
            EvaluationRequest(0, own.encoding, own.weights),
        )
        return own.simulation.holdings, [site.answer(each).values for each in asked]

    holdings, before = counts(frame)
    for which, rows in enumerate((holdings.split.members[0], holdings.held_out[0])):
        other = frame.copy()
        other.loc[holdings.owner_of == holdings.owner_of[rows[0]], ["age", "ill"]] = "9000", "yes"
        moved = counts(other)[1][which] - before[which]
        assert (moved.min(), moved.max()) == pytest.approx((-1, 1))


def embedding(shape, classes):
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, classes)

        def forward(self, x):
            return self.table(x.long()).sum(dim=1)

    return Tokens()


@pytest.mark.parametrize("options", [{}, {"engine": "opacus"}, {"unit": "client"}])
def test_a_row_that_breaks_the_model_neither_stops_the_run_nor_moves_it(tmp_path, caplog, options):
    x = np.random.default_rng(0).integers(0, 5, (60, 3)).astype(np.float32)
    settings = {
        "model": embedding,
        "clients": 2,
        "rounds": 1,
        "noise_multiplier": 0,
        "learning_rate": 1,
    }

    def weights(name, features):
        data = features, x[:, 0] > 2
        run = fldp_audit.train(data=data, out=tmp_path / name, **settings, **options)
        return run.model.table.weight.detach(), run

    clean, run = weights("clean", x)
    assert "The model fails" not in caplog.text
    broken = x.copy()
    broken[:10, 1] = 99  # some are trained on, and some held out
    moved = (weights("broken", broken)[0] - clean).norm()
    assert 0 < moved <= 10 * run.plan.mechanism.update_sensitivity(run.plan.clients[0]) / 2
    assert "The model fails on some records" in caplog.text
    with pytest.raises(Refusal, match="every record"):
        weights("hopeless", x + 99)
