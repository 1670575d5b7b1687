"""Where a site takes its messages: sealed bytes in, sealed bytes out."""

import logging
from dataclasses import replace
from datetime import date

import numpy as np

from fldp_audit.api.cohorts import refuse_unaffordable
from fldp_audit.api.federated.admission import admitted, roster_of, telling_refusals
from fldp_audit.api.federated.session import Session
from fldp_audit.api.federated.site_rows import (
    among_the_sites,
    consent_to,
    own_rows,
    own_schema,
    source_of,
)
from fldp_audit.api.training import SITES_OWN_DATA, describe
from fldp_audit.common import serial
from fldp_audit.common.errors import Refusal
from fldp_audit.findings.testimony import SiteWord
from fldp_audit.network import protocol
from fldp_audit.network.identities import digest_of
from fldp_audit.network.proposals import joint_schema, plan_of, reading_of, refuse_other_plan
from fldp_audit.network.protocol import Agreement, Ask, Closing, Message, Proposal, Reply
from fldp_audit.network.site_folder import SiteFolder, StudyFile
from fldp_audit.sites.site import RequestRefused
from fldp_audit.store.cohort_file import CohortFile
from fldp_audit.store.contents import MODEL_FILE, OUTCOME, Federation, Manifest
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.shared import SharedFolder, holds_run
from fldp_audit.study import Study

logger = logging.getLogger(__name__)

_MOST_WAITING = 20
_HALTED = "This site cannot go on with the study. Its operator has been told why."


class Desk:
    """Guarantee: a reply holds a paid release, the witness's word, the offer that the operator approved, or a
    refusal that follows from no row. Rows are read only in a way that the operator has approved.
    """

    def __init__(self, site: SiteFolder) -> None:
        self._site, self._channel = site, site.channel_to(site.coordinator)
        self._sessions: dict[str, Session] = {}
        self._halted: set[str] = set()

    def close(self) -> None:
        for run_id in list(self._sessions):
            self._end_session(run_id)

    def _end_session(self, run_id: str) -> None:
        if session := self._sessions.pop(run_id, None):
            session.unlock()

    def answer(self, sealed: bytes) -> bytes:
        if len(sealed) > protocol.MOST_BYTES:
            return protocol.TOO_LARGE
        if (content := self._channel.open(sealed)) is None:
            logger.warning("Refused a message that is not from the pinned coordinator.")
            return protocol.UNKNOWN_SENDER
        return self._channel.seal(protocol.packed(*self._reply_to(content)), answering=sealed)

    def _reply_to(self, content: bytes) -> tuple[Reply, np.ndarray | None]:
        try:
            message, array = protocol.message_in(content)
        except ValueError as problem:
            logger.warning("Refused a malformed message.")
            return Reply(refusal=f"The message is malformed ({str(problem)[:200]})."), None
        file = self._site.study(message.run_id)
        try:
            return self._handle(message, array, file)
        except RequestRefused as refusal:
            logger.warning("Refused a message on the study %s: %s", file.run_id[:8], refusal)
            return Reply(refusal=str(refusal)), None
        except Exception as problem:
            # Its cause may lie in a row. So it stays here, and the coordinator gets no second try.
            logger.warning(
                "The study %s is halted until this site is served again: %s",
                file.run_id[:8],
                problem,
            )
            logger.info("Where it arose:", exc_info=True)
            self._halted.add(file.run_id)
            self._end_session(file.run_id)
            return Reply(refusal=_HALTED), None

    def _handle(
        self, message: Message, array: bytes, file: StudyFile
    ) -> tuple[Reply, np.ndarray | None]:
        if file.run_id in self._halted:
            raise RequestRefused(_HALTED)
        if file.is_refused:
            self._end_session(file.run_id)
            raise RequestRefused("The site's operator has refused this study.")
        if isinstance(message, Proposal):
            return self._consider(message, file), None
        if isinstance(message, Agreement):
            self._agree(message, file)
            return Reply(), None
        if not holds_run(file.run):
            raise RequestRefused("This site has agreed to no such study.")
        try:
            request = message.request(array) if isinstance(message, Ask) else None
            weights = protocol.weights_in(array)
        except ValueError as problem:
            raise RequestRefused(f"The request is malformed ({problem}).") from problem
        if isinstance(message, Closing):
            return Reply(word=self._close(message, weights, file)), None
        assert request
        return Reply(), self._session(file).answer(request)

    def _is_approved_already(self, proposal: Proposal) -> bool:
        """The same files are then read exactly as they were for a study that the operator approved."""
        if self._site.cohort is None:
            return True
        if not self._site.rules.unattended:
            return False
        sources = {
            consent.source
            for each in self._site.studies()
            if (consent := each.consent)
            and not each.is_refused
            and (earlier := each.proposal)
            and reading_of(earlier) == reading_of(proposal)
        }
        return bool(sources) and source_of(self._site) in sources

    def _consider(self, proposal: Proposal, file: StudyFile) -> Reply:
        if (known := file.proposal) and serial.dumps(known) != serial.dumps(proposal):
            raise RequestRefused("Another study was proposed under this identifier.")
        if consent := file.consent:
            return Reply(offer=consent.offer)
        with telling_refusals():
            study = admitted(self._site, proposal)
        if not known:
            if sum(each.state == "waiting" for each in self._site.studies()) >= _MOST_WAITING:
                raise RequestRefused("Too many studies wait for this site's operator.")
            file.keep(proposal)
        if self._is_approved_already(proposal):
            consent, _ = consent_to(self._site, proposal, study)
            file.keep(consent)
            return Reply(offer=consent.offer)
        if not known:
            logger.warning(
                "A study waits for approval. See it with: fldp-audit site show %s %s",
                self._site.path,
                file.run_id[:8],
            )
        return Reply(is_waiting=True)

    def _agree(self, agreement: Agreement, file: StudyFile) -> None:
        site, proposal, consent = self._site, file.proposal, file.consent
        if not (proposal and consent):
            raise RequestRefused("This site has approved no such study.")
        if holds_run(file.run):
            if digest_of(file.agreement) != digest_of(agreement):
                raise RequestRefused("This site has agreed to another plan for this study.")
            return
        with telling_refusals():
            study, cards = admitted(site, proposal), roster_of(site, proposal)
            schema, number = joint_schema(proposal, cards, agreement.offers), cards.index(site.card)
            if agreement.offers[number] != consent.offer:
                raise Refusal("This site's own offer is not the one that it made.")
            refuse_other_plan(plan_of(proposal, schema), agreement.plan)
            refuse_unaffordable(site.cohort, [agreement.plan], "This study", number)
            paid = CohortFile(site.cohort).read().entries if site.cohort else ()
            if file.sent() or any(each.run_id == file.run_id for each in paid):
                raise Refusal("This study began here once, and its ledger is gone.")
        if site.cohort and source_of(site) != consent.source:
            raise RequestRefused("The site's data has changed since it approved this study.")
        study = Study.of(study, {"latest_date": study.data.latest_date or date.today()})
        holdings = own_rows(study, consent.shuffle_key)
        if own_schema(site, study, holdings, len(cards)) != consent.offer.schema:
            raise Refusal("The data is not read as it was when the study was approved.")
        simulation = among_the_sites(study, holdings, schema, number)
        about = replace(
            describe(simulation.study),
            data=SITES_OWN_DATA,
            run_id=file.run_id,
            federation=Federation("site", number),
        )
        file.keep(agreement)
        RunFolder.create(file.run, Manifest(about, schema, agreement.plan), simulation.origin())

    def _session(self, file: StudyFile) -> Session:
        if file.run_id not in self._sessions:
            if file.state == "finished":
                raise RequestRefused("This study is over.")
            self._sessions[file.run_id] = Session(self._site, file)
        return self._sessions[file.run_id]

    def _close(self, closing: Closing, weights: np.ndarray, file: StudyFile) -> SiteWord:
        if file.run_id in self._sessions or file.state != "finished":
            self._session(file).close(closing.outcome, weights)
            self._end_session(file.run_id)
        testimony, card = SharedFolder(file.run).testimony(), self._site.card
        assert testimony
        if testimony.digests[OUTCOME.name] != digest_of(closing.outcome):
            raise RequestRefused("This study has closed with another result.")
        word = SiteWord(
            site=card.name,
            card=card.fingerprint,
            signing_key=card.signing_key,
            examination=testimony.examination,
            code=testimony.code,
            digests={name: each for name, each in testimony.digests.items() if name != MODEL_FILE},
        )
        file.note_sent("the witness's pass or fail", sha256=digest_of(word))
        return self._site.keys.signed(word)
