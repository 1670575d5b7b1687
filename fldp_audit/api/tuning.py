"""A sweep under one total ε: trials in private, and the best one as the only run that is released."""

import hashlib
import logging
import math
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fldp_audit.accountants.selection import Selection
from fldp_audit.api import training
from fldp_audit.api.cohorts import refuse_unaffordable
from fldp_audit.api.results import Run
from fldp_audit.api.runs import run_study, vet_audit
from fldp_audit.api.simulation import Simulation, load_data, storable, with_absolute_paths
from fldp_audit.common import serial
from fldp_audit.common.atomic import PARTIAL
from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.common.locking import locked
from fldp_audit.common.progress import Progress
from fldp_audit.data.dataset import Dataset
from fldp_audit.federation.coordinator import Diverged
from fldp_audit.privacy.plan import Plan, Tuning
from fldp_audit.privacy.trial_budgets import TrialBudget, share_budget
from fldp_audit.reporting.report import published_scores
from fldp_audit.scoring.breakdown import Detail
from fldp_audit.store.contents import MEASUREMENTS, OUTCOME, TRIALS_FILE, File
from fldp_audit.store.files import Files
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.shared import holds_run
from fldp_audit.study import Study, TrainingOptions, flag

logger = logging.getLogger(__name__)

_LOCK = "trials.lock"
_TUNABLE = {*TrainingOptions.names(), "model", "loss", "clip_norm", "clip_quantile"}


@dataclass(frozen=True)
class Trials:
    """Private: under private selection, even how many there are must stay secret."""

    asked: str  # a hash of the sweep's options
    budget: TrialBudget
    settings: tuple[int, ...]  # which one each trial takes
    best: int | None = None


TRIALS = File(TRIALS_FILE, Trials)


def is_tuning(out: Path) -> bool:
    return (out / "private" / TRIALS.name).is_file()


def _refuse_options(first: Study, varied: Sequence[str]) -> None:
    if fixed := sorted(set(varied) - _TUNABLE):
        raise Refusal(
            f"Under one total ε, {flag(fixed[0])} cannot vary. Only the model, its training and"
            " its clipping can."
        )
    for name in ("epsilon", "noise_multiplier", "no_privacy", "start_from"):
        if first.given.get(name) not in (None, False):
            raise Refusal(
                f"{flag(name)} does not go with --total-epsilon, which sets each trial's budget."
            )


class _Tuner:
    def __init__(
        self, studies: Sequence[Study], total: float, out: Path, progress: Progress
    ) -> None:
        self._studies, self._total, self._out, self._progress = studies, total, out, progress
        self._datasets: dict[object, Dataset] = {}

    def _dataset(self, study: Study) -> Dataset:
        """The model decides whether images go through scattering."""
        if (model := study.model.model) not in self._datasets:
            self._datasets[model] = load_data(study)
        return self._datasets[model]

    def _as_trial(self, tuning: Tuning, plan: Plan) -> Plan:
        if plan.detail and not plan.detail.sites_are_apart:  # a table by site would blur the score
            plan = replace(plan, detail=Detail(by_site=False))
        return replace(plan, tuning=tuning, epsilon=self._total)

    def planned(self, asked: str, *, may_select: bool) -> Trials:
        """Nothing is spent on trials that cannot all be run."""
        simulations = [
            Simulation.prepare(Study.of(each, {"epsilon": self._total}), self._dataset(each))
            for each in self._studies
        ]
        for each in simulations:
            vet_audit(each.study.audit, each.holdings.dataset)
            each.vet_model()

        def plans(epsilon: float) -> list[Plan]:
            return [each.plan(epsilon=epsilon) for each in simulations]

        budget = share_budget(plans, self._total, may_select=may_select)
        chosen = plans(budget.epsilon)
        if not (simulations[0].schema.public_data or all(each.evaluation for each in chosen)):
            raise Refusal(
                "At this budget, the noise would hide each trial's score. Try fewer settings."
            )
        refuse_unaffordable(self._studies[0].privacy.cohort, chosen, "These trials")
        settings, random = list(range(len(chosen))), secrets.SystemRandom()
        if mean := budget.tunings[0].mean_trials:
            settings = random.choices(settings, k=Selection(mean).draw(random.random()))
        return Trials(asked, budget, tuple(settings))

    def _folder(self, number: int) -> Path:
        return self._out / "private/trials" / str(number)

    def _trained(self, trials: Trials, number: int) -> RunFolder:
        setting, path = trials.settings[number], self._folder(number)
        study = Study.of(self._studies[setting], {"epsilon": trials.budget.epsilon})
        if holds_run(path):
            folder = RunFolder(path)
            simulation = Simulation.reopen(
                folder, data=study.data.data, model=study.model.model, loss=study.model.loss
            )
        else:
            amend = partial(self._as_trial, trials.budget.tunings[setting])
            folder, simulation = training.begin(
                study, path, self._dataset(study), None, amend, remarks=not number
            )
        if not folder.shared.is_finished:
            simulation.encode_once(folder, self._progress)
            with folder.locked():
                training.train_to_the_end(folder, simulation, self._progress)
        return folder

    def _rank(self, trials: Trials, number: int) -> tuple[float, ...]:
        """Guarantee: it follows from that trial's releases alone. A violation wins, so as to be reported."""
        self._progress("Trials", number, len(trials.settings), "")
        try:
            shared = self._trained(trials, number).shared
        except Diverged:
            return ()
        schema, plan = shared.manifest.schema, shared.manifest.plan
        if schema.public_data:
            scores = list(shared.read(MEASUREMENTS).scorecard)
        else:
            scores = published_scores(schema, plan, shared.read(OUTCOME))
        values = {
            name: each.value
            for name, each in scores[0].metrics.items()
            if not math.isnan(each.value)
        }
        is_violation = shared.standing_audit() is not None
        metrics = (values.get(name, -math.inf) for name in ("auroc", schema.task.headline))
        return float(is_violation), *metrics

    def best(self, trials: Trials) -> int:
        ranks = [self._rank(trials, number) for number in range(len(trials.settings))]
        self._progress("Trials", len(ranks), len(ranks), "")
        if not any(ranks):
            raise Failure("Every trial diverged. Try smaller learning rates.")
        return max(range(len(ranks)), key=ranks.__getitem__)

    def release(self, best: int) -> None:
        """It can be repeated after a crash. The other trials go, lest one be published too."""
        if not holds_run(self._out):
            if not holds_run(self._folder(best)):
                raise Refusal(
                    f"The sweep in {self._out} is finished, but its shared/ is gone. Put it back."
                )
            for path in (self._folder(best) / "private").iterdir():
                path.rename(self._out / "private" / path.name)
            (self._folder(best) / "shared").rename(self._out / "shared")
        shutil.rmtree(self._folder(best).parent, ignore_errors=True)


def tune(
    studies: Sequence[Study],
    varied: Sequence[str],
    total_epsilon: float,
    out: Path,
    progress: Progress,
    *,
    against_public_only: bool,
) -> tuple[int, Run]:
    """Which of the studies was best, and its run in `out`, whose guarantee covers all the trials."""
    _refuse_options(studies[0], varied)
    settings = [serial.plain(storable(with_absolute_paths(each).settings())) for each in studies]
    asked = hashlib.sha256(
        serial.dumps([settings, float(total_epsilon), against_public_only]).encode()
    ).hexdigest()
    tuner, private = _Tuner(studies, total_epsilon, out, progress), Files(out / "private")
    planned = None
    if not is_tuning(out):
        leftovers = {out / "private", private.path / _LOCK}  # of a crash before any trial
        if out.is_file() or any(e not in leftovers and e.suffix != PARTIAL for e in out.rglob("*")):
            RunFolder.refuse_occupied(out)
        if against_public_only and studies[0].privacy.cohort:
            logger.warning(
                "A cohort's cap holds against the sites too, so the trials are composed."
            )
        planned = tuner.planned(
            asked, may_select=against_public_only and not studies[0].privacy.cohort
        )
        out.mkdir(parents=True, exist_ok=True)
        private.path.mkdir(0o700, exist_ok=True)
    is_taken = f"Another process is working in {out}."
    with locked(private.path / _LOCK, wait_seconds=0, if_taken=is_taken):
        if planned and not private.has(TRIALS):
            private.write(TRIALS, planned)
        if (trials := private.read(TRIALS)).asked != asked:
            raise Refusal(
                f"The trials in {out} have other options. Repeat the first command, or choose another --out."
            )
        if (best := trials.best) is None:
            best = tuner.best(trials)
            private.write(TRIALS, replace(trials, best=best))
        tuner.release(best)
        chosen = trials.settings[best]
        return chosen, run_study(studies[chosen], out, progress, resume=True)
