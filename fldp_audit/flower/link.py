"""A coordinator's side of Flower: it gets a message to each site and the reply back, through any outage."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Self

import httpx
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import control_pb2, fab_pb2
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient

from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.flower.mailbox import Mailbox
from fldp_audit.flower.processes import bypass_proxies_on_loopback
from fldp_audit.network.identities import Card
from fldp_audit.network.protocol import TOO_LARGE

logger = logging.getLogger(__name__)

_APP_SETTINGS = """
[project]
name = "{name}"
version = "1.0.0"
[tool.flwr.app]
publisher = "fldpaudit"
[tool.flwr.app.components]
serverapp = "app:server"
clientapp = "app:client"
"""
# All times are in seconds. A node that finds no message sleeps for 3, so during a study each is kept
# awake with empty ones. It takes 0.5 for any message.
_POLL = 0.05
_NUDGE_AFTER, _NUDGES_END = 0.3, 15.0
_FIRST_REPEAT, _LONGEST_REPEAT = 10.0, 120.0  # of a message that is not answered
_BEFORE_RECONNECTING = 1.0
_BEFORE_WARNING = 10.0


def _control(address: str, certificate: bytes) -> "closing[ControlHttpClient]":
    bypass_proxies_on_loopback()
    return closing(
        ControlHttpClient.from_server_address(
            address, insecure=False, root_certificates=certificate, interceptors=[]
        )
    )


def register(address: str, certificate: bytes, sites: Sequence[Card]) -> list[int]:
    """Lets those sites' nodes in, and returns their numbers. Raises `httpx.HTTPError`."""
    with _control(address, certificate) as control:
        listed = control.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        known = {each.public_key: each.node_id for each in listed if each.status != "unregistered"}
        keys = [(card.node_key or "").encode() for card in sites]
        return [
            known.get(key)
            or control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key)).node_id
            for key in keys
        ]


def app_bundle(name: str, code: bytes | None = None) -> bytes:
    """A Flower app whose `code` defines `server` and `client`. Even a run without code needs one."""
    files = {"pyproject.toml": _APP_SETTINGS.format(name=name).encode()}
    if code:
        files["app.py"] = code
    return bytes(build_fab_from_files(files)[0])


def submit(address: str, certificate: bytes, app: bytes) -> str:
    """Opens a run, and returns the app's hash."""
    fab = fab_pb2.Fab(hash_str=hashlib.sha256(app).hexdigest(), content=app)
    with _control(address, certificate) as control:
        control.StartRun(control_pb2.StartRunRequest(fab=fab))
    return str(fab.hash_str)


@dataclass
class _Node:
    number: int
    unanswered: set[str] = field(default_factory=set)
    heard: float = 0.0
    # Of the message that is being delivered:
    copies: set[str] = field(default_factory=set)
    due: float = 0.0
    repeat_after: float = _FIRST_REPEAT


class Link:
    """A `Post`. Messages may arrive more than once. `tend` is called while it waits."""

    def __init__(
        self,
        address: str,
        certificate: bytes,
        sites: Sequence[Card],
        patience: float,
        tend: Callable[[], None] | None = None,
    ) -> None:
        self._address, self._certificate, self._sites = address, certificate, sites
        self._patience, self._tend = patience, tend
        self._mailbox = Mailbox(address, certificate)
        self._nodes: list[_Node] = []
        self._app = app_bundle("fldp-audit")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._mailbox, suppress(httpx.HTTPError):
            self._mailbox.finish()

    def _connect(self) -> None:
        numbers = register(self._address, self._certificate, self._sites)
        own = submit(self._address, self._certificate, self._app)
        while (claimed := self._mailbox.claim(TaskType.SERVER_APP)) not in (None, own):
            logger.info("Passed over somebody else's app.")
        self._nodes = list(map(_Node, numbers)) if claimed else []

    def _send(self, letters: Mapping[int, bytes], *, nudges: bool) -> None:
        now, outgoing = time.monotonic(), list[tuple[_Node, bytes]]()
        for site, node in enumerate(self._nodes):
            if site in letters and now >= node.due:
                outgoing += [(node, letters[site]), (node, b"")]
                node.due = now + node.repeat_after
                node.repeat_after = min(2 * node.repeat_after, _LONGEST_REPEAT)
            elif nudges and len(node.unanswered) < 2 and now > node.heard + _NUDGE_AFTER:
                outgoing.append((node, b""))
        online = self._mailbox.online() if outgoing else set()
        for node, _ in outgoing:
            if node.number not in online:
                node.unanswered.clear()
                node.due = node.heard = now + _BEFORE_RECONNECTING
                node.repeat_after = _FIRST_REPEAT
        if outgoing := [(node, content) for node, content in outgoing if node.number in online]:
            names = self._mailbox.send(
                SUPERLINK_NODE_ID, [(node.number, each) for node, each in outgoing]
            )
            for name, (node, content) in zip(names, outgoing, strict=True):
                if name:  # Flower took it
                    node.unanswered.add(name)
                if content:
                    node.copies.add(name)

    def _receive(self) -> dict[int, bytes]:
        asked, replies = {name: k for k, e in enumerate(self._nodes) for name in e.unanswered}, {}
        for letter in self._mailbox.receive(list(asked)) if asked else ():
            if (site := asked.get(name := letter.header.reply_to_message_id)) is None:
                continue
            node = self._nodes[site]
            node.unanswered.discard(name)
            node.heard = time.monotonic()
            if name in node.copies and (letter.content or letter.is_too_large):
                replies[site] = letter.content or TOO_LARGE
            elif name in node.copies:  # Flower lost it
                node.due = node.heard + _BEFORE_RECONNECTING
        return replies

    def __call__(self, letters: Mapping[int, bytes]) -> dict[int, bytes]:
        started, replies, announced = time.monotonic(), dict[int, bytes](), ""
        for node in self._nodes:
            node.copies, node.due, node.repeat_after = set(), -math.inf, _FIRST_REPEAT
        while left := {site: each for site, each in letters.items() if site not in replies}:
            waited = time.monotonic() - started
            awaited = ", ".join(self._sites[k].name for k in left)
            if self._tend:
                self._tend()
            try:
                if not self._nodes:
                    self._connect()
                self._send(left, nudges=waited < _NUDGES_END)
                time.sleep(_POLL if waited < _NUDGES_END else _BEFORE_RECONNECTING)
                replies = self._receive() | replies
            except httpx.HTTPError as problem:
                if "CERTIFICATE_VERIFY_FAILED" in str(problem):
                    raise Refusal(
                        f"What answers at {self._address} is not this coordinator's superlink."
                    ) from problem
                logger.debug("The superlink did not answer: %r", problem)
                self._nodes = []
                awaited = (
                    f"the superlink at {self._address}, which fldp-audit coordinator serve starts"
                )
                time.sleep(_BEFORE_RECONNECTING)
            if waited > self._patience and len(replies) < len(letters):
                raise Failure(
                    f"For {self._patience:g} seconds there was no answer from {awaited}. Nothing is lost:"
                    " repeat this command with --resume."
                )
            if waited > _BEFORE_WARNING and awaited != announced:
                logger.warning("Waiting for %s.", awaited)
                announced = awaited
        return replies
