import inspect
import logging

import pytest

import fldp_audit
from fldp_audit import Refusal, Study
from fldp_audit.study import AuditOptions
from fldp_audit.study.keywords import AuditKeywords, StudyKeywords


def test_a_study_knows_what_was_given():
    study = Study(trust="local", epsilon="3", rounds=None, drop="a")
    assert study.given == {"drop": ("a",), "epsilon": 3.0, "trust": "local"}
    assert Study.of(study, {"no_privacy": True}).given.keys() == {"drop", "no_privacy", "trust"}


def test_the_keywords_are_the_options():
    assert set(StudyKeywords.__annotations__) == set(Study().settings())
    assert list(AuditKeywords.__annotations__) == AuditOptions.names()


@pytest.mark.parametrize("name", sorted(set(fldp_audit.__all__) - {"Failure", "Refusal"}))
def test_public_functions_list_their_arguments(name):
    parameters = inspect.signature(getattr(fldp_audit, name)).parameters
    assert all(each.kind != each.VAR_KEYWORD for each in parameters.values())
    if name in ("Study", "check", "run", "sweep", "train"):
        assert parameters["trust"].default == "local"


def test_an_audit_takes_no_training_option(tmp_path):
    with pytest.raises(Refusal, match="--epsilon is no option of an audit"):
        fldp_audit.audit(tmp_path, epsilon=3)


def test_the_library_logs_and_prints_nothing(clinic_options, tmp_path, caplog, capsys, cli):
    with caplog.at_level(logging.INFO, "fldp_audit"):
        fldp_audit.train(out=tmp_path / "run", epsilon=3, rounds=1, **clinic_options)
    assert "Preprocessing pass 3" in caplog.text
    assert capsys.readouterr().out == ""
    assert "Read 1797 rows" in cli("check", "--data", "digits", "--epsilon", 1, "--verbose").stderr
