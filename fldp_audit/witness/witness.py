"""The witness of one run, from the first request to the released model."""

import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.holdings import Holdings
from fldp_audit.engine.observation import Step
from fldp_audit.federation.checkpoints import Checkpoints, saved_clip_norms, saved_progress
from fldp_audit.federation.masking import MaskKeys
from fldp_audit.federation.messages import (
    DECOYS,
    ClippingRequest,
    CountsRequest,
    EvaluationRequest,
    Request,
    TrainingRequest,
)
from fldp_audit.federation.preprocessing import Passes
from fldp_audit.findings.testimony import ASPECTS, Examination
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import Encoding
from fldp_audit.store.contents import Outcome
from fldp_audit.witness.counts import Counts
from fldp_audit.witness.counts_noise import CountsNoise
from fldp_audit.witness.gradients import Reference
from fldp_audit.witness.ledger import ledger_problems
from fldp_audit.witness.masks import Masks
from fldp_audit.witness.optimisers import ServerSteps
from fldp_audit.witness.parties import rounds_to_examine
from fldp_audit.witness.rounds import Rounds, Tests
from fldp_audit.witness.spot_checks import SpotChecks
from fldp_audit.witness.tails import Test, error_budget
from fldp_audit.witness.terms import Terms

if TYPE_CHECKING:
    from fldp_audit.models.architecture import Architecture


_NOT_CLIPPED = "A step is not its noise plus the per-record clipped sum."
_NOTHING_SEEN = (
    b"[{}, 0, -1]"  # as `_save` writes it: the problems, the rounds examined, the last round
)
_MADE_UP = 16  # records, tried in a site's first, second, fourth round and so on


class Witness:
    """Guarantee: if training keeps to the plan, the examination is the same whatever the rows and the
    noise, except with a chance that `plan.witness_delta` pays for. No statistic leaves this object.

    Assumes round-off that is no worse than nudging the weights. In a real federation the work is parted:
    the witness of a `site` sees that one client, and the coordinator's has no `holdings`.
    """

    def __init__(
        self,
        plan: Plan,
        holdings: Holdings | None,
        architecture: "Architecture",
        saved: Checkpoints,
        site: int | None = None,
    ) -> None:
        self._plan, self._holdings, self._architecture = plan, holdings, architecture
        own_clients = plan.everyone if site is None else [site]
        watched = [] if holdings is None else own_clients
        self._terms, self._saved = Terms(plan, watched, sees_server=site is None), saved
        self._site = site
        self._witnesses = 1 if holdings and site is None else len(plan.clients) + 1
        self._counts = holdings and Counts(self._terms, holdings, architecture.schema)
        self._counts_noise = CountsNoise(self._terms, architecture.schema)
        self._passes = Passes(plan, architecture.schema)
        self._rounds: Rounds | None = None
        self._spot_checks: SpotChecks | None = None
        self._reference: Reference | None = None
        self._seen: np.ndarray | None = None
        self._masks: Masks | None = None
        # Set where the weights may be crafted. It is told all that the rows can bear on, and the
        # examination is not: round-off could otherwise be made to tell of one row.
        self.tell_operator: Callable[[str], None] | None = None
        starts, state = saved.load("witness") or (0, _NOTHING_SEEN)
        self._start = starts + 1
        self._problems, self._examined_before, self._last_round = json.loads(state)
        self._budget = error_budget(Ledger.forecast(plan), self._start, self._witnesses)
        self._sees_all = not (starts or saved.load("training"))
        self._encoding = architecture.schema.encoding if self._sees_all and site is None else None
        if adapted := saved_clip_norms(saved):
            self._terms.clip_norm = adapted[-1]
        self._tallies: Floats | None = None
        self._shown: np.ndarray | None = None
        self._limits: list[str] = []
        self._turns = 0
        self._save()
        saved.sync()

    def _save(self) -> None:
        examined = self._examined_before + (self._rounds.examined if self._rounds else 0)
        state = self._problems, examined, self._last_round
        self._saved.save("witness", self._start, json.dumps(state).encode())

    def expect_masks(self, keys: MaskKeys) -> None:
        self._masks = Masks(self._terms, keys)

    def _report(self, aspect: str, problem: str, *, of_rows: bool = False) -> None:
        """The first problem of each aspect is kept, and outlives any crash."""
        if of_rows and self.tell_operator:
            self.tell_operator(problem)
        elif aspect not in self._problems:
            self._problems[aspect] = problem
            self._save()
            self._saved.sync()

    def _judge(self, tests: Tests, *, of_rows: bool = False) -> None:
        with np.errstate(all="ignore"):
            for aspect, (problem, evidence) in tests:
                if self._budget.exceeded(problem, evidence):
                    self._report(aspect, problem, of_rows=of_rows or aspect == "clipping")

    def _judge_counts(self, tests: Iterable[Test], *, of_rows: bool = False) -> None:
        self._judge((("counts", each) for each in tests), of_rows=of_rows)

    def _shown_next(self, encoding: Encoding, weights: np.ndarray) -> None:
        """Whatever the server shows must follow from the releases so far."""
        if self._site is None and self._encoding is not encoding:
            if self._encoding is not None and self._passes.finished(self._encoding) != encoding:
                self._report(
                    "counts", "The encoding of the columns does not follow from noisy counts."
                )
            self._encoding = encoding
        if self._shown is not None and not np.array_equal(self._shown, weights):
            self._report("rounds", "The model changed without a release.")
        self._shown = weights
        if self._rounds:
            self._judge(self._rounds.close(weights))

    def _first_round(self, encoding: Encoding) -> Rounds:
        trainer, terms = self._architecture.trainer(encoding), self._terms
        if self._holdings and self._plan.mechanism.clips_each_record:
            loss, records = self._architecture.loss.losses, self._holdings.records(encoding)
            reference = self._reference = Reference(trainer, records, loss, terms.clip_norm)
            self._spot_checks = SpotChecks(terms, reference)
            if not reference.is_possible:
                self._limits.append(
                    "The model is random even without dropout, so no step could be recomputed."
                )
            elif reference.replays:
                self._limits.append("Steps were recomputed with dropout off.")
        # Only now is the server's state known: after a crash it may have repeated a round unseen.
        plan = self._plan
        server = ServerSteps(plan, saved_progress(self._saved, plan)) if plan.server else None
        return Rounds(terms, self._holdings, trainer.layout, server)

    def asked(self, request: Request) -> None:
        """Before the site works out an answer."""
        if self._site is not None and isinstance(request, TrainingRequest | ClippingRequest):
            # A site takes the server's choice, which the coordinator's witness checks.
            self._terms.clip_norm = request.clip_norm or self._terms.clip_norm
        if not isinstance(request, TrainingRequest | EvaluationRequest):
            return
        self._shown_next(request.encoding, request.weights)
        if not isinstance(request, TrainingRequest):
            return
        if self._rounds and self._rounds.is_due:
            self._judge(self._rounds.examine())
            self._save()
        if not self._last_round < request.number < self._plan.rounds:
            self._report("rounds", "A round runs that the ledger does not pay for.")
            self._judge(self._rounds.examine() if self._rounds else iter(()))
        self._rounds = self._rounds or self._first_round(request.encoding)
        index = min(request.number, self._plan.rounds - 1)
        self._rounds.begin(index)
        self._terms.clip_norms[index] = self._terms.clip_norm
        self._follow_clip_norm(request)
        if self._spot_checks:
            self._spot_checks.choose(request.number)

    def _follow_clip_norm(self, request: TrainingRequest | ClippingRequest) -> None:
        if (request.clip_norm or self._plan.mechanism.clip_norm) != self._terms.clip_norm:
            self._report(
                "clipping", "The clip norm does not follow from the plan and noisy counts."
            )

    def see(self, step: Step) -> None:
        assert self._rounds
        self._rounds.see(step)
        if self._spot_checks:
            self._spot_checks.see(step)

    def trained(self, request: TrainingRequest, release: np.ndarray) -> None:
        assert self._rounds
        self._rounds.released(request.weights.copy(), release.copy())
        self._shown, self._seen, self._turns = None, release.copy(), self._turns + 1
        if self._spot_checks and self._spot_checks.disagree():
            self._report("clipping", _NOT_CLIPPED, of_rows=True)
            self._spot_checks = self._spot_checks if self.tell_operator else None
        if (
            self.tell_operator
            and self._reference
            and self._reference.is_possible
            and self._turns.bit_count() == 1
        ):
            labels = self._architecture.schema.task.made_up_labels(torch.arange(_MADE_UP))
            weights = torch.from_numpy(request.weights).to(self._architecture.options.device)
            if self._reference.disagrees_on_made_up(weights, labels):
                self._report("clipping", "Made-up records are not each clipped on their own.")
        self._last_round = request.number  # after any save, since a crash now repeats the round

    def server_added(self, noise: torch.Tensor) -> None:
        if self._rounds:
            self._rounds.server_added(noise.numpy(force=True)[0].copy())

    def scored(self, outputs: np.ndarray) -> None:
        assert self._counts
        self._counts.outputs = outputs

    def counted(
        self, request: CountsRequest, rows: Indices, weights: Floats, exact: Floats, release: Floats
    ) -> None:
        assert self._counts
        self._judge_counts(self._counts.of_rows(request, rows, weights, exact), of_rows=True)
        self._seen = release.copy()
        padded = np.append(exact, np.zeros(DECOYS))
        self._judge_counts(self._counts_noise.of(request, padded, release, by_server=False))

    def sent(self, request: Request, values: np.ndarray) -> None:
        """What is about to leave the site."""
        seen, self._seen = self._seen, None
        if seen is not None and self._masks:
            self._judge(("rounds", each) for each in self._masks.tests(request, seen, values))
        elif seen is None or not np.array_equal(seen, values, equal_nan=True):
            self._report("rounds", "What was sent is not what was examined.")

    def pooled(
        self, request: CountsRequest, total: Floats, noisy: Floats, noise_std: float
    ) -> None:
        """The server's sum of the releases, before and after its own noise."""
        self._judge_counts(self._counts_noise.of(request, total, noisy, by_server=True))
        if isinstance(request, EvaluationRequest):
            self._tallies = noisy[:-DECOYS].copy()
        elif isinstance(request, ClippingRequest):
            assert self._plan.clipping
            self._follow_clip_norm(request)
            self._terms.clip_norm = self._plan.clipping.next_norm(
                self._terms.clip_norm, request.number, float(noisy[0])
            )
        elif self._encoding is not None:
            if request != self._passes.request(self._encoding, request.number):
                self._report("counts", "What is counted does not follow from earlier noisy counts.")
            self._encoding = self._passes.refined(
                self._encoding, request, noisy[:-DECOYS], noise_std
            )

    def conclude(self, ledger: Ledger, model: torch.nn.Module, outcome: Outcome) -> Examination:
        """On what is about to be published."""
        encoding = outcome.encoding(self._architecture.schema)
        layout = self._architecture.trainer(encoding).layout
        self._shown_next(encoding, layout.weights_of(model).numpy(force=True))
        untrained = self._architecture.trainer(encoding).model.state_dict()
        trained = {id(each) for each in model.parameters() if each.requires_grad}
        for name, value in model.state_dict(keep_vars=True).items():
            if id(value) in trained:
                continue
            if not value.allclose(untrained[name], rtol=0, atol=0, equal_nan=True):
                self._report("rounds", "The released model holds values that no release paid for.")
        if self._tallies is not None and self._tallies.tolist() != outcome.held_out_tallies:
            self._report("counts", "The published tallies are not the noisy ones.")
        turns, values = np.zeros(len(self._plan.clients), np.int64), 0
        if rounds := self._rounds:
            self._judge(rounds.examine())
            self._judge(rounds.so_far())
            self._judge(iter([("noise", rounds.noise.overall())]))
            turns, values = rounds.turns, rounds.noise.values
        for problem in ledger_problems(self._terms, ledger, turns):
            self._report("ledger", problem)
        self._last_round = self._plan.rounds
        self._save()
        self._saved.sync()
        examined = self._examined_before + (rounds.examined if rounds else 0)
        released = rounds_to_examine(self._plan, self._site)
        if self._sees_all and examined < released:
            self._report("rounds", "Some rounds ran out of the witness's sight.")
        if released and not rounds:
            self._limits.append(
                "An interruption after the last round kept the witness from holding the released model"
                " against the last release."
            )
        problems = {name: self._problems[name] for name in ASPECTS if name in self._problems}
        return Examination(
            problems,
            examined,
            values,
            self._start,
            self._limits,
            witnesses=self._witnesses,
            is_wary=bool(self.tell_operator),
        )
