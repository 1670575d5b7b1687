"""A run from a GPU on a machine that has none. Its files differ only in the stored option."""

import json

import pytest
import torch

import fldp_audit

NOTE = "the CPU is used"


class Killed(BaseException):
    pass


def kill_in_round_two(task, done, total, note):
    if (task, done) == ("Training", 2):
        raise Killed


@pytest.fixture
def from_gpu(tmp_path, monkeypatch, clinic_options):
    """An unfinished run."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    folder = tmp_path / "run"
    with pytest.raises(Killed):
        fldp_audit.train(
            **clinic_options, epsilon=3, rounds=4, out=folder, progress=kill_in_round_two
        )
    origin = json.loads((path := folder / "private/study.json").read_text())
    origin["settings"]["device"] = "cuda"
    path.write_text(json.dumps(origin))
    return folder


@pytest.mark.parametrize("device", [(), ("--device", "cpu"), ("--device", "cuda")])
def test_it_resumes_on_the_cpu_and_says_so_once(cli, from_gpu, device):
    result = cli("train", "--resume", "--out", from_gpu, *device)
    assert result.stderr.count(NOTE) == 1
    assert (from_gpu / "shared/model.safetensors").exists()


def test_it_is_audited_reported_and_used(cli, from_gpu, clinic_options, tmp_path):
    fldp_audit.train(out=from_gpu, resume=True)
    audited = cli(
        "audit",
        from_gpu,
        "--audit-seconds",
        0.3,
        "--attack",
        "canary",
        "--attack",
        "loss",
        "--json",
    )
    assert audited.stderr.count(NOTE) == 1
    assert {"canary", "loss"} <= {each["attack"] for each in audited.values["findings"]}
    cli("report", from_gpu, "--format", "json")
    assert fldp_audit.recheck(from_gpu / "report.json").passed
    assert len(fldp_audit.predict(from_gpu, clinic_options["data"])["prediction"]) == 600
