"""What an earlier release stored still opens, whole. The files in stored/ are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import fldp_audit
from fldp_audit.store.contents import FORMAT

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_is_reported_rechecked_and_audited_again(number, tmp_path, cli):
    folder = shutil.copytree(STORED / f"format-{number}", tmp_path / "run")
    verdict = json.loads((folder / "shared/audit.json").read_text(encoding="utf-8"))["verdict"]
    assert not fldp_audit.recheck(folder / "report.json").problems
    assert "A stored study" in fldp_audit.write_report(folder, format="md").read_text("utf-8")
    assert sum(each.numel() for each in fldp_audit.load_model(folder).parameters()) == 62

    resumed = cli("train", STORED / "study.toml", "--resume", "--out", folder, "--json").values
    assert all(2.9 < each["epsilon"] <= 3 for each in resumed["guarantees"])
    again = fldp_audit.audit(folder, attack="gradient-alignment", audit_seconds=0.5)
    assert again.findings
    assert again.earlier_verdicts == [verdict]
