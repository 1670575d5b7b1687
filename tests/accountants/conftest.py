import pytest


@pytest.fixture(autouse=True)
def nothing_remembered(remembered_accounting, monkeypatch):
    """Here the accountants themselves are tested."""
    for owner, name, original in remembered_accounting:
        monkeypatch.setattr(owner, name, original)
