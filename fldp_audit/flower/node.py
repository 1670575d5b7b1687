"""A site's side of Flower: it answers the messages of its supernode."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import httpx
from flwr.supercore.constant import TaskType

from fldp_audit.flower.mailbox import Letter, Mailbox
from fldp_audit.flower.processes import LOOPBACK, Child
from fldp_audit.network.protocol import TOO_LARGE, UNKNOWN_SENDER

logger = logging.getLogger(__name__)

_NOT_LET_IN = "[code: 2004]"  # in the log of a node that the superlink turned away
_POLL_IN_A_STUDY, _POLL_AT_REST = 0.08, 0.4  # seconds
_IDLE_AFTER, _AT_REST_AFTER = 1.0, 30.0  # seconds


def _cause(node: Child) -> str:
    if _NOT_LET_IN in (words := node.exit_reason):
        return (
            "The superlink does not let it in yet: it has only just started, or the coordinator"
            " has not pinned this site, or this site's last node was killed under a minute ago."
        )
    return words


def _reply(letter: Letter, answer: Callable[[bytes], bytes]) -> bytes:
    if letter.content is not None:
        # An empty message only keeps the node awake.
        return answer(letter.content) if letter.content else b""
    logger.warning(
        "Refused a message that is %s.", "too large" if letter.is_too_large else "none of ours"
    )
    return TOO_LARGE if letter.is_too_large else UNKNOWN_SENDER


def answer_messages(
    node: Child, port: int, answer: Callable[[bytes], bytes], when_idle: Callable[[], None]
) -> NoReturn:
    """Guarantee: nothing of an app is unpacked or run. A message reaches `answer` as bytes, or not at all."""
    latest, announced = time.monotonic(), ""
    with Mailbox(f"{LOOPBACK}:{port}", None) as mailbox:
        while True:
            if node.keep_alive() and (cause := _cause(node)) != announced:
                logger.warning("The Flower node ended, and is started again. %s", cause)
                announced = cause
            try:
                # A node waits for a reply to any kind of task, so each gets one.
                is_new = mailbox.claim(TaskType.CLIENT_APP, TaskType.AGENT_APP) is not None
                if letters := mailbox.receive() if is_new else mailbox.arrived():
                    mailbox.reply(letters[0], _reply(letters[0], answer))
                    mailbox.finish()
                    latest, announced = time.monotonic(), ""
                elif time.monotonic() > latest + _IDLE_AFTER:
                    when_idle()
            except httpx.HTTPError as problem:  # the coordinator asks again
                logger.debug("The node did not answer: %r", problem)
                with suppress(httpx.HTTPError):
                    mailbox.finish()
            time.sleep(
                _POLL_IN_A_STUDY if time.monotonic() < latest + _AT_REST_AFTER else _POLL_AT_REST
            )
