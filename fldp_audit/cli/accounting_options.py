"""The options by which the accounting commands are told what ran, and for whom ε is to hold."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fldp_audit.cli.options import PATH
from fldp_audit.common.decoding import decode
from fldp_audit.common.errors import Refusal
from fldp_audit.study import flag

if TYPE_CHECKING:
    from fldp_audit.accountants import AnyEvent, Neighbours, Scheme

sample_rate = click.option(
    "--sample-rate", type=float, help="Each record's chance to be in a batch."
)
steps = click.option("--steps", type=int, help="All steps of the run.")
records = click.option("--records", type=int, help="How many there are, for --max-batch-size.")
accountant = click.option(
    "--accountant",
    default="prv",
    show_default=True,
    metavar="NAME",
    help="basic, advanced, rdp, prv, prv-microsoft or a plug-in.",
)
noise_schedule = click.option(
    "--noise-schedule",
    type=PATH,
    metavar="FILE",
    help="In place of --steps: a text file with each step's noise multiplier on a line.",
)

_SCHEME = [
    click.option(
        "--sampling",
        type=click.Choice(["poisson", "shuffle", "fixed"]),
        help="Independent draws, epochs of 1 / sample rate steps, or a batch of fixed size drawn"
        " anew at each step.  [default: poisson]",
    ),
    click.option(
        "--adjacency",
        type=click.Choice(["zero-out", "replace"]),
        help="A unit's data against nothing, or against other data.  [default: zero-out]",
    ),
    click.option(
        "--group-size", type=int, metavar="K", help="Protect any K units together.  [default: 1]"
    ),
    click.option("--max-batch-size", type=int, help="Larger Poisson batches are cut to this size."),
    click.option(
        "--count-noise-multiplier",
        type=float,
        help="Adaptive clipping: the noise on each step's count, over the count's sensitivity.",
    ),
    click.option(
        "--noise",
        type=click.Choice(["gaussian", "laplace", "discrete-gaussian"]),
        help="[default: gaussian]",
    ),
    click.option(
        "--sensitivity",
        type=int,
        help="For discrete noise: the most that a unit adds.  [default: 1]",
    ),
    click.option(
        "--norm", type=click.Choice(["l1", "l2"]), help="The norm of --sensitivity.  [default: l1]"
    ),
]


def scheme_options(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_SCHEME):
        function = option(function)
    return function


def take_scheme(options: dict[str, Any]) -> tuple["Scheme", "Neighbours"]:
    """Takes the options that describe these two out of `options`."""
    from fldp_audit.accountants import Neighbours, Scheme

    def take(kind: Any) -> Any:
        return kind(**{f.name: options.pop(f.name) for f in fields(kind) if f.name in options})

    if ("records" in options) != ("max_batch_size" in options):
        raise Refusal("Give --records and --max-batch-size together.")
    return take(Scheme), take(Neighbours)


def read_schedule(path: Path) -> list[float]:
    try:
        lines = decode(path.read_bytes(), path.name, "Save it as UTF-8.").splitlines()
    except OSError as problem:
        raise Refusal(f"{path} cannot be read: {problem.strerror}.") from problem
    multipliers = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            multipliers.append(float(line))
        except ValueError:
            raise Refusal(
                f"Line {number} of {path} must be one noise multiplier, not {line[:40]!r}."
            ) from None
    if not multipliers:
        raise Refusal(f"{path} holds no noise multiplier.")
    return multipliers


def _check_exactly(options: dict[str, Any], *needed: str) -> None:
    if missing := [name for name in needed if name not in options]:
        raise Refusal(f"Missing option {flag(missing[0])}.")
    if extra := [name for name in options if name not in needed]:
        raise Refusal(f"{flag(extra[0])} does not apply with {flag(needed[0])}.")


def events_of(scheme: "Scheme", options: dict[str, Any]) -> list["AnyEvent"]:
    """What ran, from a checkpoint, a schedule or the three numbers."""
    from fldp_audit.accountants.shuffling import in_passes

    passes, rest = options.get("passes"), {k: v for k, v in options.items() if k != "passes"}
    if passes is not None and scheme.sampling != "shuffle":
        raise Refusal("--passes goes with --sampling shuffle.")
    if passes is None and scheme.sampling == "shuffle" and "opacus_checkpoint" in options:
        raise Refusal(
            "A checkpoint does not say how many passes over the data were begun. Give --passes."
        )
    events = _events(scheme, rest)
    return events if passes is None else [e for event in events for e in in_passes(event, passes)]


def _events(scheme: "Scheme", options: dict[str, Any]) -> list["AnyEvent"]:
    from fldp_audit.accountants import opacus_history

    if "opacus_checkpoint" in options:
        _check_exactly(options, "opacus_checkpoint")
        return scheme.events(opacus_history(options["opacus_checkpoint"]))
    if "noise_schedule" in options:
        _check_exactly(options, "noise_schedule", "sample_rate")
        rate = options["sample_rate"]
        return scheme.events((sigma, rate, 1) for sigma in read_schedule(options["noise_schedule"]))
    _check_exactly(options, "sample_rate", "noise_multiplier", "steps")
    return [scheme.event(**options)]
