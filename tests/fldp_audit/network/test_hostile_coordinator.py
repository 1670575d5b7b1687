"""A coordinator of our own making, with the right keys, gets a refusal and nothing else."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import fldp_audit
from fldp_audit.common import serial
from fldp_audit.federation.binning import Buckets, EvenBins, Magnitudes
from fldp_audit.network import protocol
from fldp_audit.network.coordinator_folder import CoordinatorFolder
from fldp_audit.network.identities import Keys, exchange_key_of, new_secret
from fldp_audit.network.protocol import Closing, Reply
from fldp_audit.privacy.trust import Distributed
from fldp_audit.schema.codes import Scaling
from fldp_audit.sites import counting
from fldp_audit.store.contents import Outcome


def refusals(federation, *messages):
    """Each is a message, or one with its array."""

    def state():
        return federation.spent(), [each.sent() for each in federation.sites[0].studies()]

    before, reasons = state(), []
    for each in messages:
        reply, array = federation.say(0, *each if isinstance(each, tuple) else [each])
        assert (replace(reply, refusal=None), array, state()) == (Reply(), b"", before)
        assert "cannot go on" not in reply.refusal
        reasons.append(reply.refusal)
    return reasons


def of_kind(kind, number=0):
    return lambda message: (
        (getattr(message, "kind", ""), getattr(message, "number", 0)) == (kind, number)
    )


def with_column(ask, place, **changes):
    columns = list(ask.encoding.columns)
    columns[place] = replace(columns[place], **changes)
    return replace(ask, encoding=replace(ask.encoding, columns=tuple(columns)))


def test_a_proposal_cannot_name_a_path_a_budget_or_a_stranger(hospitals):
    federation = hospitals()
    proposal, _ = federation.until(lambda message: message.type == "proposal")
    settings = [
        {"data": "/etc/passwd"},
        {"cohort": "another.json"},
        {"public_data": True},
        {"start_from": "."},
        {"model": "../../evil.py:net"},
        {"model": ["logreg"]},
        {"loss": "evil.py:loss"},
        {"encoder": "mlp", "text": "ward"},
        {"unit": "person", "person_column": "dose"},
        {
            "columns": {
                "AGE": {"kind": "number", "replace": {"101": "x"}},
                "age": {"kind": "number"},
            }
        },
        {"encoder": "someone/a-model", "text": "ward"},
        {"epsilon": None, "no_privacy": True},
        {"epsilon": "many"},
    ]
    rosters = (*proposal.roster, "f" * 32), proposal.roster[1:], proposal.roster * 2
    refusals(
        federation,
        *(replace(proposal, settings=proposal.settings | each) for each in settings),
        *(replace(proposal, roster=each) for each in rosters),
        replace(proposal, run_id="../../../outside"),
        replace(proposal, protocol=0),
    )
    assert federation.sites[0].studies() == []
    assert federation.say(0, proposal)[0].is_waiting
    refusals(federation, replace(proposal, settings=proposal.settings | {"epsilon": 30}))


def test_less_noise_and_lies_about_the_other_sites_are_refused(hospitals):
    federation = hospitals()
    agreement, _ = federation.until(
        lambda message: message.type == "agreement", trust="distributed"
    )
    plan, (own, second, third) = agreement.plan, agreement.offers

    def clients(which=slice(None), **factors):
        changed = list(plan.clients)
        changed[which] = [
            replace(e, **{k: getattr(e, k) * v for k, v in factors.items()}) for e in changed[which]
        ]
        return replace(plan, clients=tuple(changed))

    plans = [
        clients(noise_multiplier=0.9999),
        clients(slice(1, 2), noise_multiplier=1 - 1e-7),
        clients(slice(1, 3), units=100),
        clients(steps=2),
        clients(sample_rate=0.5),
        replace(plan, clients=plan.clients * 2),
        replace(plan, trust=Distributed(colluders=0)),
        replace(plan, client_sample_rate=0.1),
        replace(plan, rounds=plan.rounds + 1),
        replace(plan, preprocessing=replace(plan.preprocessing, noise_multiplier=0.0)),
        replace(plan, mechanism=replace(plan.mechanism, clip_norm=None)),
    ]
    larger = replace(second.schema, clients=(replace(second.schema.clients[0], units=10**6),))
    stolen = replace(second, mask_key=exchange_key_of(new_secret()))
    offers = [
        (own, replace(second, schema=larger), third),
        (own, stolen, third),
        (own, Keys.new().signed(stolen), third),
        (own, federation.coordinator.keys.signed(stolen), third),
        (own, second, second),
        (own, second),
        (),
    ]
    reasons = refusals(federation, *(replace(agreement, plan=each) for each in plans))
    assert all("The plan differs" in each for each in reasons)
    refusals(federation, *(replace(agreement, offers=each) for each in offers))
    assert federation.say(0, agreement) == (Reply(), b"")
    refusals(federation, replace(agreement, plan=clients(noise_multiplier=1 + 1e-9)))


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_a_request_is_answered_once_in_its_turn_and_as_it_was_first_put(hospitals, trust):
    federation = hospitals()
    earlier = tuple(federation.until(of_kind("training", 0), trust=trust))
    ask, weights = federation.until(of_kind("training", 1), trust=trust, resume=True)
    outcome = Outcome(ask.encoding.columns, len(weights), None, scaling=ask.encoding.scaling)
    refusals(
        federation,
        *((replace(ask, number=each), weights) for each in (-1, 2, 10**30)),
        *((replace(ask, kind=each), weights) for each in ("evaluation", "clipping", "rows")),
        *((replace(ask, clip_norm=each), weights) for each in (1e-9, 0.0, math.inf)),
        *(
            (ask, each)
            for each in (
                weights[1:],
                np.tile(weights, 1000),
                weights * np.nan,
                np.zeros(3, np.uint8),
            )
        ),
        (with_column(ask, 0, range=(0.0, 1.0)), weights),
        (replace(ask, run_id="0" * 32), weights),
        (Closing(run_id=ask.run_id, outcome=outcome), weights),
    )
    answer = federation.say(0, ask, weights)
    federation.restart()
    assert answer[1]
    assert federation.say(0, ask, weights) == answer
    assert all(
        "already answered" in each for each in refusals(federation, earlier, (ask, weights + 1e-3))
    )


def test_what_is_counted_must_be_what_preprocessing_could_ask(hospitals):
    federation = hospitals()
    ask, _ = federation.until(of_kind("histograms"))
    federation.say(0, ask)
    binnings = [
        (Buckets("age"),),
        (Magnitudes("ward"),),
        (Magnitudes("patient"),),
        (Magnitudes("dose"),),
        (EvenBins("age", (63.0, 63.0)),),
        (EvenBins("age", (0.0, math.inf)),),
        (Buckets("ward"),) * 1000,
    ]
    refusals(federation, *(replace(ask, number=1, binnings=each) for each in binnings))
    ask, _ = federation.until(of_kind("moments", 3), resume=True)
    refusals(
        federation,
        with_column(ask, 0, range=(0.0, 1e-320)),
        with_column(ask, 0, name="patient"),
        with_column(ask, 0, knots=10**9),
        with_column(ask, 1, range=(0.0, 1.0)),
        with_column(ask, 2, buckets=(5000,)),
        with_column(ask, 2, shared_slots=0),
        with_column(ask, 2, categories=("Heart",)),
        replace(ask, encoding=replace(ask.encoding, scaling=Scaling(1e38))),
        replace(ask, encoding=replace(ask.encoding, label=ask.encoding.columns[0])),
        replace(ask, encoding=None),
    )


def test_oversized_malformed_and_foreign_messages_are_not_acted_on(
    hospitals, tmp_path, monkeypatch
):
    federation = hospitals()
    proposal, _ = federation.until(lambda message: message.type == "proposal")
    text = json.dumps(serial.plain(proposal)).encode()
    refusals(
        federation,
        b"",
        b"\xff\x00",
        b"[" * 10**6,
        b'{"type": "rows"}',
        text + b" " * protocol.MOST_TEXT_BYTES,
    )
    card = federation.sites[0].card
    sealed = federation.coordinator.channel_to(card).seal(text)
    stranger = CoordinatorFolder.create(tmp_path / "stranger", "coordinator", "127.0.0.1:9092")
    others = [stranger.channel_to(card), federation.sites[1].channel_to(card)]
    others.append(federation.coordinator.channel_to(federation.sites[1].card))
    for foreign in (
        text,
        b"x",
        sealed[:-1] + bytes([sealed[-1] ^ 1]),
        *(each.seal(text) for each in others),
    ):
        assert federation.deliver(0, foreign) == protocol.UNKNOWN_SENDER
    monkeypatch.setattr(protocol, "MOST_BYTES", len(sealed) - 1)
    assert federation.deliver(0, sealed) == protocol.TOO_LARGE
    assert federation.sites[0].studies() == []


def test_a_failure_on_the_rows_says_nothing_and_cannot_be_probed_again(
    hospitals, monkeypatch, caplog
):
    federation = hospitals()
    ask, _ = federation.until(of_kind("histograms"))

    def fail(*_):
        raise fldp_audit.Refusal("In row 7, 'Stroke' is odd.")

    with monkeypatch.context() as patch:
        patch.setattr(counting, "exact_counts", fail)
        first = federation.say(0, ask)
    assert federation.say(0, ask) == first
    assert ("Stroke" in first[0].refusal, "Stroke" in caplog.text) == (False, True)
    federation.restart()
    assert federation.say(0, ask)[1]
