"""A Flower mod that saves a client's updates for `fldp-audit attack`. It imports neither Flower nor torch."""

import json
import logging
import re
import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import save

from fldp_audit.common.atomic import partial_name, rename_folder, write_atomically
from fldp_audit.store.saved_updates import RECEIVED, SENT

if TYPE_CHECKING:
    from flwr.app import Context, Message

logger = logging.getLogger(__name__)

_OWNER_ONLY = 0o700
_LONGEST_NAME = 100


def _as_name(value: object) -> str:
    """The server chooses the round's name, which must not lead out of the folder."""
    return re.sub(r"[^\w -]", "_", str(value))[:_LONGEST_NAME] or "_"


class UpdateRecorder:
    """Saves the arrays that a client receives and sends in training, under `folder/CLIENT/ROUND/`.

    Put it first, so that it sees the reply as the other mods have left it:

    >>> app = ClientApp(mods=[UpdateRecorder("updates"), *others])  # doctest: +SKIP

    `client` is by default the node's `partition-id`, or else its id. Where a message has several
    array records, `record` names the model's.

    Guarantee: the message and the reply pass unchanged, also when saving fails, which is only logged.
    On POSIX, only their owner can read the files. Nothing that was saved before is replaced.
    """

    def __init__(
        self, folder: str | Path, *, client: str | None = None, record: str = "arrays"
    ) -> None:
        self._folder, self._client, self._record = Path(folder).expanduser(), client, record

    def _snapshot(self, message: "Message") -> bytes | None:
        if not message.has_content() or not (records := message.content.array_records):
            return None
        arrays = {}
        for name, record in records.items():
            prefix = "" if name == self._record or len(records) == 1 else f"{name}/"
            for key, array in record.items():
                arrays[prefix + key] = np.asarray(array.numpy(), order="C")
        others = {**message.content.config_records, **message.content.metric_records}
        values = json.dumps({name: dict(each) for name, each in others.items()}, default=repr)
        return save(arrays, {"run": str(message.metadata.run_id), "values": values})

    def _save(self, client: str, round: str, received: bytes, sent: bytes) -> None:
        home = self._folder / client
        self._folder.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        home.mkdir(_OWNER_ONLY, exist_ok=True)
        draft = partial_name(home / round)
        draft.mkdir(_OWNER_ONLY)
        try:
            write_atomically(draft / RECEIVED, received, owner_only=True)
            write_atomically(draft / SENT, sent, owner_only=True)
            names = (round if again == 1 else f"{round}-{again}" for again in count(1))
            rename_folder(draft, next(home / e for e in names if not (home / e).exists()))
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _place(self, message: "Message", context: "Context") -> tuple[str, str]:
        configs = message.content.config_records.values()
        rounds = [each["server-round"] for each in configs if "server-round" in each]
        client = self._client or context.node_config.get("partition-id", context.node_id)
        return _as_name(client), _as_name(rounds[0] if rounds else message.metadata.group_id or 1)

    def __call__(
        self,
        message: "Message",
        context: "Context",
        call_next: Callable[["Message", "Context"], "Message"],
    ) -> "Message":
        received = None
        try:
            # The app may write into the message, so it is copied first.
            if message.metadata.message_type.partition(".")[0] == "train":
                place, received = self._place(message, context), self._snapshot(message)
        except Exception as failure:
            logger.warning("An update was not recorded: %r", failure)
        reply = call_next(message, context)
        try:
            if received and (sent := self._snapshot(reply)):
                self._save(*place, received, sent)
        except Exception as failure:
            logger.warning("An update was not recorded: %r", failure)
        return reply
