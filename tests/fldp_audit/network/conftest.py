"""Sites that answer in this process. They get the same bytes as they would through Flower."""

from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest

import fldp_audit
from fldp_audit import Failure
from fldp_audit.api.federated import coordinating, one_machine
from fldp_audit.api.federated.desk import Desk
from fldp_audit.network import protocol, remote
from fldp_audit.network.coordinator_folder import CoordinatorFolder
from fldp_audit.network.site_folder import SiteFolder
from fldp_audit.operating.serving import audit_own_rows

NAMES = "North", "South", "West"
STUDY = {
    "label": "ill",
    "classes": ["no", "yes"],
    "columns": {
        "age": {"kind": "number"},
        "dose": {"kind": "number", "range": [0, 10]},
        "ward": {"kind": "category"},
        "smoker": {"kind": "yes/no"},
    },
    "epsilon": 20,
    "rounds": 4,
}


class Hospitals:
    """`on_post` sees each batch of messages before it is delivered, and `on_reply` each site's reply."""

    def __init__(self, home, clinic, write_csv, **rules):
        self.home, self.hub, self.out = home, home / "hub", home / "run"
        self.approves, self.on_post, self.on_reply, self.desks = True, None, None, {}
        self.paths = [home / name for name in NAMES]
        fldp_audit.init_coordinator(self.hub, address="127.0.0.1:9092")
        rules = {"epsilon": 60, "delta": 1e-5, "unit": "record", "allow_trust": "central"} | rules
        for name, path in zip(NAMES, self.paths, strict=True):
            rows = [row for row in clinic[1] if row[1] == name]
            data = write_csv(home / f"{name}.csv", clinic[0], rows)
            fldp_audit.init_site(path, name=name, data=data, **rules)
        for path in self.hub, *self.paths:
            fldp_audit.pin_cards(path, self.hub, *self.paths)
        self.sites, self.coordinator = (
            list(map(SiteFolder, self.paths)),
            CoordinatorFolder(self.hub),
        )

    def restart(self):
        while self.desks:
            self.desks.popitem()[1].close()

    def deliver(self, number, sealed):
        if number not in self.desks:
            self.desks[number] = Desk(self.sites[number])
        return self.desks[number].answer(sealed)

    def opened(self, number, sealed):
        """A message to that site, as the site reads it."""
        site = self.sites[number]
        return protocol.message_in(site.channel_to(site.coordinator).open(sealed))

    def say(self, number, message, array=None):
        """What a coordinator of one's own making gets."""
        channel = self.coordinator.channel_to(self.sites[number].card)
        content = message if isinstance(message, bytes) else protocol.packed(message, array)
        sealed = channel.seal(content)
        return protocol.reply_in(channel.open(self.deliver(number, sealed), sealed))

    def post(self, letters):
        if self.on_post:
            self.on_post(letters)
        replies = {}
        for number, sealed in letters.items():
            replies[number] = self.deliver(number, sealed)
            if self.on_reply:
                self.on_reply(number, sealed, replies[number])
            for study in self.sites[number].studies():
                if self.approves and study.state == "waiting":
                    fldp_audit.approve_study(self.paths[number], study.run_id)
        return replies

    def train(self, call=fldp_audit.train, **options):
        return call(**STUDY | {"coordinator": self.hub, "out": self.out} | options)

    def until(self, is_reached, **options):
        """Runs the study up to the first such message, and returns that undelivered, with its array."""
        found = []

        def stop(letters):
            message, array = self.opened(0, letters[0])
            if is_reached(message):
                found.extend((message, protocol.weights_in(array)))
                raise Failure("Stopped.")

        self.on_post = stop
        with suppress(Failure):
            self.train(**options)
        self.on_post = None
        assert found
        return found

    def set_rules(self, number, **changes):
        self.sites[number].set_rules(replace(self.sites[number].rules, **changes))

    def spent(self):
        return [fldp_audit.show_site(path).budget.epsilon for path in self.paths]


@pytest.fixture
def hospitals(tmp_path, clinic, write_csv, monkeypatch):
    made = []

    @contextmanager
    def post(*_):
        yield made[-1].post

    def make(**rules):
        made.append(Hospitals(tmp_path, clinic, write_csv, **rules))
        return made[-1]

    monkeypatch.setattr(coordinating, "flower_post", post)
    monkeypatch.setattr(remote, "_BETWEEN_PROPOSALS", 0)
    yield make
    for each in made:
        each.restart()


@pytest.fixture
def without_processes(monkeypatch):
    """For --runtime flower."""

    @contextmanager
    def started(coordinator, sites, patience):
        desks = list(map(Desk, sites))

        def tend():
            for site in sites:
                for file in site.awaiting_audit():
                    audit_own_rows(site, file)

        try:
            yield lambda letters: {k: desks[k].answer(each) for k, each in letters.items()}, tend
        finally:
            for desk in desks:
                desk.close()

    monkeypatch.setattr(one_machine, "started", started)
