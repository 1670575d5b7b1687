"""Calling the function under audit, and recording what it sends."""

import inspect
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.verification.directions import Aims, Directions, unit_noise
from fldp_audit.verification.rig import Deal
from fldp_audit.verification.sent import NOT_FINITE, Values

Function = Callable[..., Any]

_FAINT = 1e-14  # of a canary's gradient
_SURELY = 3.0  # standard deviations
_LIBRARIES = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Call:
    updates: Floats  # a row for each whole set of weights that was sent, less the weights received
    values: Values  # all that was sent
    steps: Floats | None = None  # a row for each step, where they could be told apart
    batches: list[Indices] | None = None  # the distinct records of each step, where recognised


@dataclass
class Run:
    """Rounds on one model, or at one server. The function may keep what it likes between them."""

    sizes: list[int] | None = None  # the clients' row counts, for a server
    round: int = 0
    given: dict[str, Any] = field(default_factory=dict)  # the objects that each round is handed
    state: dict[str, Any] = field(default_factory=dict)  # the function's own


class Crash(Refusal):
    """The function raised an error."""


def crash(failure: BaseException) -> Crash:
    """Names the user's own line, and the last one if a library raised the error."""
    frames = traceback.extract_tb(failure.__traceback__)[1:]
    own = [
        frame
        for frame in frames
        if _LIBRARIES.isdisjoint(Path(frame.filename).parts)
        and Path(frame.filename).parent != Path(__file__).parent
    ]
    places = [
        f"{Path(frame.filename).name}, line {frame.lineno}, in {frame.name}"
        + (f": `{frame.line}`" if frame.line and frame in own[-1:] else "")
        for frame in [*own[-3:], *(each for each in frames[-1:] if each not in own)]
    ]
    where = f" It was raised at {', then '.join(places)}." if places else ""
    return Crash(
        f"The function failed with {type(failure).__name__}: {str(failure).rstrip('.?')}.{where}"
    )


def _is_finite(call: Call) -> bool:
    return bool(np.abs(call.updates).max(initial=0) < NOT_FINITE)


class Subject(ABC):
    """The function, as a game sees it: a deal goes in, and what the server gets comes out."""

    units: int
    families: list[Directions]  # the first is the usual one
    names: list[tuple[str, int]]  # of the parameters, with their sizes
    is_probe = True
    may_send_other_weights = False  # what it returns is not understood, and may replace the model
    description: str

    def __init__(self, function: Function, rounds: int) -> None:
        self.function, self.rounds = function, rounds
        self.calls = 0
        self.on_call: Callable[[Call, int], None] = lambda *_: None  # with its round
        self.weight_names: set[str] = set()  # among the values that were sent last
        self.polarity = np.ones(1)  # for each set of weights; a gradient points against an update
        self._needs_background = False
        self._total_lean, self._leans = 0.0, 0
        self.keywords: set[str] = set()
        with suppress(TypeError, ValueError):  # a built-in function may have no signature
            taken = inspect.signature(function).parameters
            self.keywords = {"server_round", "state"} & taken.keys()

    @abstractmethod
    def _call(self, run: Run, deal: Deal) -> Call: ...

    def call(self, run: Run, deal: Deal) -> Call:
        """One round. A run that has had all its rounds begins anew."""
        if run.round == self.rounds:
            run.round, run.given, run.state = 0, {}, {}
        if self._needs_background and deal.background is None:
            deal = replace(deal, background=self._usual_aim().times(_FAINT))
        call = self._call(run, deal)
        self.calls += 1
        self.on_call(call, run.round)
        run.round += 1
        return call

    def invoke(self, run: Run, *arguments: Any) -> Any:
        offered = {"server_round": run.round + 1, "state": run.state}
        keywords = {name: offered[name] for name in self.keywords}
        try:
            # Warnings would repeat a thousand times.
            with warnings.catch_warnings(action="ignore"), torch.enable_grad():
                return self.function(*arguments, **keywords)
        except (Exception, SystemExit) as failure:
            raise crash(failure) from failure

    def _usual_aim(self) -> Aims:
        return self.families[0].aims(np.zeros(1, np.int64))

    def blank(self) -> Deal:
        """No unit has a gradient."""
        return Deal(np.zeros((1, 0), np.int64), self._usual_aim())

    def everyone(self) -> Deal:
        """All units pull the same way."""
        return Deal(np.arange(self.units)[None], self._usual_aim())

    def try_blank(self) -> None:
        """Much code divides by a norm. It then gets a gradient that is faint in place of none."""
        try:
            self._needs_background = not _is_finite(self.call(Run(), self.blank()))
        except Crash:
            self._needs_background = True

    def obstacle(self, call: Call) -> tuple[str, str] | None:
        """Why this call on `everyone` leaves no game to play, and what to do about it."""
        if not call.updates.any():
            return (
                "The function neither changed the weights nor returned new ones.",
                "Train the model in place, or return its weights or their change.",
            )
        if not _is_finite(call):
            return (
                "The weights that the function sends are not finite.",
                "Find where they become infinite or NaN. The canaries' gradients are very large.",
            )
        return None

    def find_polarity(self) -> tuple[str, str] | None:
        """Learns which way the canaries move each set of weights, or gives the `obstacle`."""
        calls = [self.call(Run(), self.everyone()) for _ in range(2)]
        call = max(calls, key=lambda each: bool(each.updates.any()))
        if obstacle := self.obstacle(call):
            return obstacle
        leans = self.families[0].read(unit_noise(call.updates))[:, 0]
        self.polarity = np.where(leans < -_SURELY, -1.0, 1.0)
        return None

    def note_lean(self, lean: float) -> None:
        """Turns round once the canaries have clearly been read backwards."""
        self._total_lean += lean
        self._leans += 1
        if self._total_lean < -_SURELY * self._leans**0.5:
            self.polarity, self._total_lean = -self.polarity, -self._total_lean

    def oriented(self, call: Call) -> Floats:
        """All the sets of weights that were sent, as one that the canaries move forwards."""
        return np.asarray(np.resize(self.polarity, len(call.updates)) @ unit_noise(call.updates))
