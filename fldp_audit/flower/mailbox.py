"""An executor's side of Flower's runtime API, for messages that hold one string of bytes."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import httpx
from flwr.app import ConfigRecord, Metadata, RecordDict
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import message_pb2, node_pb2, runtime_pb2
from flwr.supercore.inflatable import inflatable_object, inflatable_protobuf_utils, inflatable_utils
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fldp_audit.flower.processes import bypass_proxies_on_loopback
from fldp_audit.network.protocol import MOST_BYTES

_FIELD = "sealed"
_OBJECTS = 3  # the message, its records, and the one record
_HEARTBEAT = 15.0  # seconds; Flower gives a task up after 60
_TIME_TO_LIVE = 1e7  # seconds, and longer than any study


class Letter(NamedTuple):
    header: Any  # Flower's metadata
    content: bytes | None  # None for an error, or whatever else is not one string of bytes
    is_too_large: bool = False


class _Arriving(NamedTuple):
    header: Any
    name: str
    missing: list[str]
    found: dict[str, bytes]


class Mailbox:
    """Without a `certificate` the connection is in the clear, for a node on this machine."""

    def __init__(self, address: str, certificate: bytes | None) -> None:
        bypass_proxies_on_loopback()
        self._client = RuntimeHttpClient.from_server_address(
            address,
            insecure=certificate is None,
            root_certificates=certificate,
            interceptors=[self],
        )
        self._token, self._run_id, self._node = "", 0, node_pb2.Node()
        self._closed, self._arriving = threading.Event(), list[_Arriving]()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._client.close()

    def intercept(self, context: Any, call_next: Any) -> Any:
        token = self._token
        return (
            RuntimeTokenHttpInterceptor(token).intercept(context, call_next)
            if token
            else call_next(context)
        )

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(_HEARTBEAT):
            with suppress(httpx.HTTPError, RuntimeError):
                if self._token:
                    self._client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())

    def claim(self, *kinds: str) -> str | None:
        """Takes the next task, if there is one, and returns the hash of its app. The app is left unopened.

        It ends the task before, whose sender may have stopped in mid-message.
        """
        found = self._client.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=kinds))
        if not found.token:
            return None
        with suppress(httpx.HTTPError):
            self.finish()
        self._token = found.token
        given = self._client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        self._run_id, self._node = given.run.run_id, node_pb2.Node(node_id=given.context.node_id)
        return str(given.run.fab_hash)

    def finish(self) -> None:
        try:
            if self._token:
                self._client.PushTaskOutput(
                    runtime_pb2.PushTaskOutputRequest(sub_status="completed")
                )
        finally:
            self._token, self._arriving = "", []

    def online(self) -> set[int]:
        return {each.node_id for each in self._client.GetNodes(runtime_pb2.GetNodesRequest()).nodes}

    def _push(self, letters: Sequence[tuple[Metadata, bytes]]) -> list[str]:
        messages = [
            make_message(header, RecordDict({_FIELD: ConfigRecord({_FIELD: content})}))
            for header, content in letters
        ]
        with inflatable_object.no_object_id_recompute():
            objects: dict[str, Any] = {}
            for each in messages:
                vars(each.metadata)["_message_id"] = each.object_id
                objects |= inflatable_object.get_all_nested_objects(each)
            pushed = self._client.PushMessages(
                runtime_pb2.PushAppMessagesRequest(
                    messages_list=[
                        message_to_proto(remove_content_from_message(e)) for e in messages
                    ],
                    message_object_trees=list(map(inflatable_object.get_object_tree, messages)),
                )
            )
            push = inflatable_protobuf_utils.make_push_object_fn_protobuf(
                self._client.PushObject, self._node, self._run_id, pushed.session_id
            )
            for name in pushed.objects_to_push:
                push(name, objects[name].deflate())
        return list(pushed.message_ids)

    def send(self, sender: int, letters: Sequence[tuple[int, bytes]]) -> list[str]:
        """To nodes. Returns the messages' identifiers, which are empty for those that were not taken."""
        addressed = []
        for place, (node, content) in enumerate(letters):
            header = Metadata(
                run_id=self._run_id,
                message_id="",
                src_node_id=sender,
                dst_node_id=node,
                reply_to_message_id="",
                group_id=str(place),
                created_at=time.time(),
                ttl=_TIME_TO_LIVE,
                message_type="query",
            )
            addressed.append((header, content))
        return self._push(addressed)

    def reply(self, to: Letter, content: bytes) -> None:
        asked, now = to.header, time.time()
        header = Metadata(
            run_id=self._run_id,
            message_id="",
            src_node_id=asked.dst_node_id,
            dst_node_id=asked.src_node_id,
            reply_to_message_id=asked.message_id,
            group_id=asked.group_id,
            created_at=now,
            ttl=max(asked.created_at + asked.ttl - now - 1, 1),  # no longer than the question's
            message_type=asked.message_type,
        )
        self._push([(header, content)])

    def _letter(self, arriving: _Arriving) -> Letter | None:
        """None while a part is still on its way."""
        header, name, missing, found = arriving
        pull = inflatable_protobuf_utils.make_pull_object_fn_protobuf(
            self._client.PullObject, self._node, self._run_id
        )
        try:
            while missing:
                part = pull(missing[-1])
                if len(found) < _OBJECTS:  # one of ours has no more
                    found[missing[-1]] = part
                missing.pop()
        except inflatable_utils.ObjectUnavailableError:
            return None
        except inflatable_utils.ObjectPullError:
            found.clear()
        self._client.ConfirmMessageReceived(
            message_pb2.ConfirmMessageReceivedRequest(
                node=self._node, run_id=self._run_id, message_object_id=name
            )
        )
        if sum(map(len, found.values())) > MOST_BYTES:
            return Letter(header, None, is_too_large=True)
        try:
            message = inflatable_utils.inflate_object_from_contents(name, found)
            content = message.content[_FIELD][_FIELD]
        except Exception:  # anyone who reaches the superlink can send anything
            content = None
        return Letter(header, content if isinstance(content, bytes) else None)

    def arrived(self) -> list[Letter]:
        letters = [self._letter(each) for each in self._arriving]
        self._arriving = [
            e for e, letter in zip(self._arriving, letters, strict=True) if not letter
        ]
        return [each for each in letters if each]

    def receive(self, replies_to: Sequence[str] = ()) -> list[Letter]:
        """Those that have arrived whole. It never waits."""
        found = self._client.PullMessages(
            runtime_pb2.PullAppMessagesRequest(message_ids=replies_to)
        )
        for message, tree in zip(found.messages_list, found.message_object_trees, strict=True):
            parts = [each.object_id for each in inflatable_object.iterate_object_tree(tree)]
            self._arriving.append(_Arriving(message.metadata, tree.object_id, parts, {}))
        return self.arrived()
