"""Each test that a score is at chance allows 4.5 standard errors."""

import numpy as np
import pandas as pd
import pytest

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.auditing import properties


@pytest.fixture
def inferred(tmp_path, monkeypatch):
    monkeypatch.setattr("fldp_audit.api.runs.rewrite_reports", lambda _: None)
    monkeypatch.setattr(properties, "_MOST_TRIALS", 100)
    random = np.random.default_rng(0)
    group, rows = random.random(20_000) < 0.35, random.standard_normal((2, 20_000))
    frame = pd.DataFrame({"a": rows[0] + 1.5 * group, "b": rows[1], "label": rows[1] + group > 0.3})
    frame = frame.assign(
        group=np.where(group, "in", "out"), unrelated=random.integers(0, 2, 20_000)
    )

    def infer(wanted, **options):
        run = fldp_audit.train(
            data=frame,
            drop=["group", "unrelated"],
            out=tmp_path / "run",
            clients=5,
            max_records=2000,
            rounds=4,
            **options,
        )
        return fldp_audit.audit(
            run.folder, data=frame, attack="property", property=wanted, audit_seconds=600
        ).findings

    return infer


def test_a_column_that_the_model_never_saw_leaks_through_record_level_privacy(inferred):
    server, client = inferred("Group=IN", epsilon=3)
    assert server.auc > 0.95
    assert 0.5 + 4.5 / np.sqrt(3 * client.trials) < client.auc <= server.auc
    assert server.property.share_error < server.property.share_error_by_chance / 2
    assert server.property.onset_accuracy > 2 * server.property.onset_chance
    assert not server.violation
    assert "--unit client" in server.summary


def test_an_unrelated_column_is_at_chance(inferred):
    server, client = inferred("unrelated=1", no_privacy=True)
    for finding in server, client:
        assert abs(finding.auc - 0.5) < 4.5 / np.sqrt(3 * finding.trials)


def test_client_level_privacy_holds_it_under_the_replace_one_curve(inferred):
    server, client = inferred("group=in", epsilon=1, unit="client")
    for finding in server, client:
        assert finding.auc - 4.5 / np.sqrt(3 * finding.trials) < finding.property.auc_allowed < 0.7


def test_by_default_it_tries_the_labels_share(inferred):
    assert inferred(None, no_privacy=True)[0].property.group == "label=true"


def test_a_group_that_is_not_there_is_refused(inferred):
    with pytest.raises(Refusal, match="0 of 20,000 rows"):
        inferred("group=nowhere", epsilon=1)
