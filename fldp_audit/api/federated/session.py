"""One study at a site, from its first request to its close."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch

from fldp_audit.api.cohorts import charging, mark_finished
from fldp_audit.api.federated.admission import telling_refusals
from fldp_audit.api.federated.site_rows import reopen_at_site
from fldp_audit.api.owners_log import OwnersLog
from fldp_audit.api.witnessing import is_witnessed, publish
from fldp_audit.common import serial
from fldp_audit.common.progress import quiet
from fldp_audit.federation.coordinator import Round
from fldp_audit.federation.masking import Masker, MaskKeys
from fldp_audit.federation.messages import (
    EvaluationRequest,
    HistogramRequest,
    MomentsRequest,
    Request,
    TrainingRequest,
)
from fldp_audit.network.identities import digest_of
from fldp_audit.network.site_folder import SiteFolder, StudyFile
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.schema import Encoding
from fldp_audit.scoring.breakdown import Breakdown
from fldp_audit.sites.site import RequestRefused, Site
from fldp_audit.sites.vetting import refuse_dishonest
from fldp_audit.store.contents import MEASUREMENTS, Outcome
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.journal import Journal
from fldp_audit.witness.witness import Witness

logger = logging.getLogger(__name__)


@contextmanager
def _logging_failures() -> Iterator[None]:
    """What the operator's own measurements run into must not show in a reply."""
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as problem:
        logger.warning("The site's own measurements failed: %r", problem)


class Session:
    """Guarantee: the whole plan is charged to the site's cohort, on disk, before the first answer."""

    def __init__(self, site: SiteFolder, file: StudyFile) -> None:
        self._file, self._cohort, self._folder = file, site.cohort, RunFolder(file.run)
        manifest, consent, agreement = self._folder.shared.manifest, file.consent, file.agreement
        plan, number = manifest.plan, manifest.description.site
        assert consent and consent.mask_secret and agreement and number is not None  # noqa: PT018
        self._plan, self._number, self._due = plan, number, plan.requests_of(number)
        self._simulation = simulation = reopen_at_site(
            self._folder, data=site.own_options.data.data
        )
        simulation.encode_once(self._folder, quiet)
        public = [bytes.fromhex(offer.mask_key) for offer in agreement.offers]
        keys = MaskKeys(
            number, bytes.fromhex(consent.mask_secret), public, digest_of(agreement).encode()
        )
        masker = None if plan.trust.server_sees_updates else Masker(plan, keys)
        with telling_refusals(), charging(self._cohort, manifest, self._folder.path):
            pass  # the folder exists already, so there is only the charge
        with ExitStack() as opened:
            opened.enter_context(self._folder.locked())
            self._journal = opened.enter_context(Journal.opened(self._folder.private.path))
            self._site = Site(
                plan, [number], simulation.holdings, simulation.architecture, self._journal, masker
            )
            if is_witnessed(plan):
                witness = Witness(
                    plan, simulation.holdings, simulation.architecture, self._journal, number
                )
                if masker:
                    witness.expect_masks(keys)
                # On one machine the owner is the coordinator, and crafts nothing.
                self._site.witness = witness
                witness.tell_operator = self._tell_operator if self._cohort else None
            self._opened = opened.pop_all()
        self._log, self._is_logging = OwnersLog(self._folder, simulation), False
        self._site.listener = self._log.hear
        self._site.batch_observer_for = self._log.batch_log_for

    def _tell_operator(self, problem: str) -> None:
        if problem not in self._file.suspicions:
            logger.warning(
                "A check on the real rows failed in the study %s. %s",
                self._file.run_id[:8],
                problem,
            )
            self._file.note_suspicion(problem)

    def unlock(self) -> None:
        self._opened.close()

    def _refuse_second_encoding(self, encoding: Encoding) -> None:
        text = serial.dumps(encoding).encode()
        if not (first := self._journal.load("encoding")):
            self._journal.save("encoding", 0, text)
        elif first[1] != text:
            raise RequestRefused("The encoding of the columns has changed in mid-study.")

    def _begin_log(self, encoding: Encoding) -> None:
        if not self._is_logging:
            self._is_logging = True
            with _logging_failures():
                self._log.begin(self._journal, encoding)

    def answer(self, request: Request) -> np.ndarray:
        """Guarantee: as `Site.answer`, and only for the plan's next request or again for its latest."""
        done, key = self._journal.requests_charged(), (request.purpose, request.number)
        name = f"{request.purpose} request {request.number + 1}"
        if key not in self._due[max(done - 1, 0) : done + 1]:
            why = "was already answered" if key in self._due[:done] else "is not the plan's next"
            raise RequestRefused(f"The {name} {why}.")
        refuse_dishonest(request, self._plan, self._simulation.architecture)
        is_new = not self._journal.has_charged(key)
        if not isinstance(request, HistogramRequest | MomentsRequest):
            self._refuse_second_encoding(request.encoding)
            self._begin_log(request.encoding)
        release = self._site.answer(request)
        self._file.note_sent(
            name if is_new else f"{name}, again",
            values=len(release.values),
            sha256=hashlib.sha256(release.values.tobytes()).hexdigest(),
            cost=serial.dumps(release.events[self._number]) if is_new else None,
        )
        if is_new and isinstance(request, TrainingRequest):
            with _logging_failures():
                weights = torch.from_numpy(request.weights)
                self._log.score(request.number, weights)
                self._log.keep(Round(request.number, weights, weights, weights))
        return release.values

    def close(self, outcome: Outcome, weights: np.ndarray) -> None:
        """The site then has a finished run folder of its own."""
        plan, architecture = self._plan, self._simulation.architecture
        if self._journal.requests_charged() < len(self._due):
            raise RequestRefused("The study cannot close before all its requests.")
        encoding, tallies = outcome.encoding(architecture.schema), outcome.held_out_tallies
        evaluation = EvaluationRequest(0, encoding, weights)
        refuse_dishonest(evaluation, plan, architecture)
        self._refuse_second_encoding(encoding)
        size = (
            Breakdown(architecture.schema, encoding, plan.detail).size if plan.evaluation else None
        )
        is_evaluated = self._journal.answer_to(("evaluation", 0), evaluation.digest()) is not None
        has_planned_tallies = (tallies and len(tallies)) == size
        is_that_model = outcome.parameters == len(weights) and is_evaluated == bool(size)
        if not (has_planned_tallies and is_that_model):
            raise RequestRefused("The result is not that of the model which was evaluated.")
        planned = {k: count for k, count in Ledger.planned(plan).items() if k[0] != self._number}
        ledger = Ledger.of(plan, {**planned, **self._journal.totals()})
        final = torch.from_numpy(weights)
        model = architecture.build(encoding, final)
        seen = self._site.witness.conclude(ledger, model, outcome) if self._site.witness else None
        self._begin_log(encoding)
        with _logging_failures():
            self._log.score(plan.rounds, final)
            measured = replace(self._log.finished(final), suspicions=self._file.suspicions)
            self._folder.measured.write(MEASUREMENTS, measured)
        publish(self._folder.shared, ledger, model, outcome, seen)
        mark_finished(self._cohort, self._folder.shared.manifest, self._folder.path)
        if consent := self._file.consent:
            self._file.keep(replace(consent, mask_secret=None))
