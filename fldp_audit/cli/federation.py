"""The commands of a site's operator, and of a coordinator's."""

import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from fldp_audit.cli.cohorts import show_balance
from fldp_audit.cli.frame import Answer, command
from fldp_audit.cli.options import PATH, given, study_options
from fldp_audit.common import serial
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.study import flag
from fldp_audit.study.keywords import SiteKeywords
from fldp_audit.study.options import PARTS, TrustName

if TYPE_CHECKING:
    from fldp_audit.network.identities import Card
    from fldp_audit.operating.studies import SiteStatus, StudyAtSite

_folder = click.argument("folder", type=PATH, metavar="DIR")
_study = click.argument("study", metavar="ID")
_MOST_SENT = 12


def _named(name: str, made: click.Command) -> click.Command:
    made.name = name
    return made


def _new_card(card: "Card", folder: Path) -> Answer:
    from fldp_audit.cli.terminal import say

    def show() -> None:
        say(
            f"Made the {card.role} {card.name} in {folder}. Its card has the fingerprint {card.fingerprint}."
        )
        others = "the coordinator and each other site" if card.role == "site" else "each site"
        say(
            f"Send {folder / 'card.json'} to {others}, and tell them the fingerprint by another way."
        )
        say(f"Then pin theirs: fldp-audit {card.role} pin {folder} CARD...")

    return Answer({"card": str(folder / "card.json"), "fingerprint": card.fingerprint}, show)


def _show_cards(cards: list["Card"]) -> None:
    from fldp_audit.cli.terminal import show_table

    rows = [[each.name, each.role, each.fingerprint, each.address or ""] for each in cards]
    if rows:
        show_table(["Pinned", "Role", "Fingerprint", "Superlink"], rows, left=range(4))


def _until_interrupted(serve: Callable[[], None]) -> Answer:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        serve()
    return Answer({}, lambda: click.echo("Stopped."))


@command
@_folder
@click.option("--name", required=True, help="The site's name, which is public.")
@click.option("--data", required=True, metavar="PATH", help="The site's own file or folder.")
@click.option("--epsilon", type=float, help="The cap, for all studies together.")
@click.option(
    "--delta", type=float, help="The cap's delta, well below one over the number of people."
)
@click.option(
    "--cohort", type=PATH, metavar="FILE", help="An existing budget, in place of a new cap."
)
@click.option(
    "--allow-trust",
    type=click.Choice(get_args(TrustName)),
    default="local",
    show_default=True,
    help="The weakest trust model to take part in.",
)
@click.option(
    "--colluders",
    type=int,
    default=1,
    show_default=True,
    help="Distributed: the fewest curious sites that a study must allow for.",
)
@click.option(
    "--allow-model",
    multiple=True,
    metavar="NAME|FILE.py:NAME",
    help="A model, loss or encoder that studies may use. By default, the built-in ones.",
)
@click.option(
    "--unattended",
    is_flag=True,
    help="Start a study unasked if one with the same schema and model was approved.",
)
@study_options(*PARTS, only=tuple(SiteKeywords.__annotations__))
def init_site(folder: Path, **options: Any) -> Answer:
    """Set a site up, from its data and its cap."""
    from fldp_audit.operating import joining

    return _new_card(joining.init_site(folder, **given(options)), folder)


@command
@_folder
@click.option(
    "--address", required=True, metavar="HOST:PORT", help="Where the sites will dial the superlink."
)
@click.option(
    "--name", default="coordinator", show_default=True, help="The name that the sites see."
)
def init_coordinator(folder: Path, address: str, name: str) -> Answer:
    """Set a coordinator up, with its keys and its superlink's certificate."""
    from fldp_audit.operating import joining

    return _new_card(joining.init_coordinator(folder, address=address, name=name), folder)


@command
@_folder
@click.argument("cards", type=PATH, nargs=-1, metavar="CARD...")
def pin(folder: Path, cards: tuple[Path, ...]) -> Answer:
    """Trust these cards, and list all that are pinned."""
    from fldp_audit.cli.terminal import say
    from fldp_audit.operating import joining

    pinned = joining.pin_cards(folder, *cards)

    def show() -> None:
        _show_cards(pinned)
        say(
            "Check each fingerprint with its owner, by another way than the card came."
            if pinned
            else "No card is pinned."
        )

    listed = [{"name": e.name, "role": e.role, "fingerprint": e.fingerprint} for e in pinned]
    return Answer({"pinned": listed}, show)


@command
@_folder
@click.option(
    "--superlink",
    metavar="HOST:PORT",
    help="Dial this, and not the address on the coordinator's card.",
)
def serve_site(folder: Path, superlink: str | None) -> Answer:
    """Start a flower-supernode and answer the coordinator, until interrupted."""
    from fldp_audit.operating import serving

    return _until_interrupted(lambda: serving.serve_site(folder, superlink=superlink))


@command
@_folder
@click.option(
    "--listen", metavar="HOST:PORT", help="Listen here, and not at the address on the card."
)
def serve_superlink(folder: Path, listen: str | None) -> Answer:
    """Start a flower-superlink for the pinned sites, until interrupted."""
    from fldp_audit.operating import serving

    return _until_interrupted(lambda: serving.serve_superlink(folder, listen=listen))


def _show_study(study: "StudyAtSite") -> None:
    from fldp_audit.cli.terminal import say, show_table

    defaults: dict[str, Any] = {"trust": "local", "model": "none named, so a linear one"}
    settings: dict[str, Any] = defaults | study.settings
    tables = {name: settings.pop(name, {}) for name in ("disclosure", "columns")}
    rows = [["sites", ", ".join(study.sites)]]
    rows += [[name.replace("_", " "), text] for name, text in tables["disclosure"].items() if text]
    rows += [
        [flag(name), value if isinstance(value, str) else serial.dumps(value)]
        for name, value in settings.items()
    ]
    rows += [[f"SHA-256 of the {name}", hashed] for name, hashed in study.code.items()]
    for name, facts in tables["columns"].items():
        rows.append([f"column {name}", ", ".join(f"{k} {v}" for k, v in facts.items() if v)])
    show_table(
        ["The coordinator asks for", ""],
        rows,
        left=(0, 1),
        title=f"Study {study.id}: {study.state}",
    )
    if study.would_reach:
        say(
            f"It would take this site to about ε = {rounded_up(study.would_reach)}, or more if its"
            " batches are small."
        )
    if study.sent:
        shown = (
            study.sent
            if len(study.sent) <= _MOST_SENT
            else [*study.sent[:4], None, *study.sent[-4:]]
        )
        rows = [
            [e.time[:19], e.what, (e.sha256 or "")[:16], f"{e.values:,}"]
            if e
            else ["…", "", "", ""]
            for e in shown
        ]
        show_table(["Time (UTC)", "Sent", "SHA-256", "Values"], rows, left=range(3))
        say(f"{len(study.sent):,} messages were sent. --json lists each with its cost.")
    if study.folder:
        say(f"The site's own ledger and reports are in {study.folder}.")


def _show_site(status: "SiteStatus") -> None:
    from fldp_audit.cli.terminal import say, show_table

    rules = status.rules
    say(
        f"{status.name}, with the fingerprint {status.fingerprint}, holds {rules.options.get('data')}.",
        "bold",
    )
    say(
        f"The weakest trust that it allows is {rules.allow_trust}. It allows {', '.join(rules.allow_models)}."
    )
    _show_cards(status.pinned)
    rows = [
        [
            e.id[:8],
            e.state,
            str(e.settings.get("label", "")),
            str(e.settings.get("trust", "local")),
            str(e.settings.get("epsilon", "")),
            f"{len(e.sent):,}",
        ]
        for e in status.studies
    ]
    if rows:
        show_table(["Study", "State", "Label", "Trust", "ε", "Messages sent"], rows, left=range(4))


@command
@_folder
@click.argument("study", metavar="[ID]", required=False)
def show(folder: Path, study: str | None) -> Answer:
    """List the site's rules, budget and studies, or show one study and what it was sent."""
    from fldp_audit.cli.terminal import say
    from fldp_audit.operating import studies

    status = studies.show_site(folder, study)

    def shown() -> None:
        if study:
            _show_study(status.studies[0])
        else:
            _show_site(status)
        if status.budget:
            show_balance(status.budget, with_runs=False)
        for each in (each for each in status.studies if each.suspicions):
            say(
                f"A check on the real rows failed in the study {each.id[:8]}. {' '.join(each.suspicions)}",
                "bold red",
            )
        for each in (each for each in status.studies if each.state == "waiting"):
            step = "approve" if study else "show"
            say(
                f"A study waits. Next: fldp-audit site {step} {folder} {each.id[:8]}", "bold yellow"
            )

    return Answer(status, shown)


@command
@_folder
@_study
@click.option("--dry-run", is_flag=True, help="Only show how the rows would be read.")
def approve(folder: Path, study: str, dry_run: bool) -> Answer:
    """Read the site's rows as a waiting study asks, and let it start."""
    from fldp_audit.cli import summaries, terminal
    from fldp_audit.operating import studies

    approval = studies.approve_study(folder, study, dry_run=dry_run)

    def shown() -> None:
        summaries.show_review(approval.review)
        sizes = (
            f"that {approval.units:,} {'people' if approval.unit == 'person' else 'rows'} are"
            f" trained on and {approval.held_out:,} held out"
        )
        told = "nothing of this site's size" if approval.unit == "client" else sizes
        terminal.say(f"The coordinator {'would be' if dry_run else 'is'} told {told}.")
        terminal.say(
            "Nothing was approved." if dry_run else f"Approved the study {approval.id[:8]}.", "bold"
        )

    return Answer(approval, shown)


@command
@_folder
@_study
def refuse(folder: Path, study: str) -> Answer:
    """Refuse a study for good, also one that is running."""
    from fldp_audit.operating import studies

    studies.refuse_study(folder, study)
    return Answer(
        {"refused": study}, lambda: click.echo("Refused. The site sends nothing more for it.")
    )


site = click.Group(
    "site",
    [_named("init", init_site), pin, _named("serve", serve_site), show, approve, refuse],
    help="Take part in studies with your own rows and budget.",
)
coordinator = click.Group(
    "coordinator",
    [_named("init", init_coordinator), pin, _named("serve", serve_superlink)],
    help="Prepare to run studies across sites, with run --coordinator.",
)
