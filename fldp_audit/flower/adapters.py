"""Flower's apps, mods and strategies as the functions that `verify` audits. No server is needed."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from fldp_audit.flower import require_flower

try:
    from flwr.app import (
        ArrayRecord,
        ConfigRecord,
        Context,
        Message,
        Metadata,
        MetricRecord,
        RecordDict,
    )
    from flwr.clientapp import ClientApp
    from flwr.supercore.task_identity import TaskIdentity
except ImportError:
    require_flower()  # which says what to install
    raise

Function = Callable[..., Any]
Values = Mapping[str, Any]

_LEARNING_RATE = 0.1
_FOREVER = 1e12  # seconds that a message lives
_MOST_POLLS = 3  # a strategy that asks for its nodes more often is waiting for more of them


@contextmanager
def _as_a_task() -> Iterator[None]:
    """Flower makes messages only inside a task. It also logs each round, and an audit has thousands."""
    logger = logging.getLogger("flwr")
    before = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with patch.multiple(TaskIdentity, _task_id=1, _run_id=1, _node_id=1):
            yield
    finally:
        logger.setLevel(before)


def _context(node_id: int, node_config: Values, run_config: Values) -> Context:
    return Context(
        run_id=1,
        node_id=node_id,
        node_config=dict(node_config),
        state=RecordDict(),
        run_config=dict(run_config),
    )


def _reply(app: ClientApp, content: RecordDict, context: Context) -> Message:
    metadata = Metadata(
        run_id=1,
        message_id="1",
        src_node_id=0,
        dst_node_id=context.node_id,
        reply_to_message_id="",
        group_id="",
        created_at=0.0,
        ttl=_FOREVER,
        message_type="train",
    )
    reply = app(Message(content, metadata=metadata), context)
    if reply.has_error():
        raise RuntimeError(f"The app replied with an error: {reply.error.reason}")
    return reply


def _plain(record: Any) -> dict[str, Any]:
    is_arrays = isinstance(record, ArrayRecord)
    return {name: each.numpy() if is_arrays else each for name, each in record.items()}


def client_update(
    app: ClientApp,
    data: Mapping[str, Callable[[Any], Any]],
    *,
    config: Values | None = None,
    run_config: Values | None = None,
    node_config: Values | None = None,
) -> Function:
    """One round of the app's training, whose whole reply counts as sent.

    `data` names the functions with which the app loads its records. Each is replaced by one that
    returns the audit's data set in the app's own form:

        client_update(app, {"my_app.load_data": lambda dataset: DataLoader(dataset, 64)})
    """
    node = {"partition-id": 0, "num-partitions": 1, **(node_config or {})}

    def update(
        model: nn.Module, dataset: Any, _: Any, server_round: int, state: dict[str, Any]
    ) -> Values:
        context = state.setdefault("context", _context(1, node, run_config or {}))
        settings = ConfigRecord({**(config or {}), "server-round": server_round})
        with ExitStack() as stack:
            stack.enter_context(_as_a_task())
            for name, in_own_form in data.items():
                stack.enter_context(patch(name, return_value=in_own_form(dataset)))
            content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "config": settings})
            reply = _reply(app, content, context)
        return {name: _plain(record) for name, record in reply.content.items()}

    return update


def _app_that_sends(
    mods: Sequence[Any], send: Callable[[Message, Context], tuple[Values, int]]
) -> ClientApp:
    app = ClientApp(mods=list(mods))

    def train(message: Message, context: Context) -> Message:
        weights, size = send(message, context)
        content = {
            "arrays": ArrayRecord(dict(weights)),
            "metrics": MetricRecord({"num-examples": size}),
        }
        return Message(RecordDict(content), reply_to=message)

    app.train()(train)
    return app


def mod_update(*mods: Any, config: Values | None = None) -> Function:
    """A client that takes one step without privacy, behind these mods. Its unit is the client."""

    def update(
        model: nn.Module, dataset: Any, loss_fn: Any, server_round: int, state: dict[str, Any]
    ) -> Any:
        def train(message: Message, _: Context) -> tuple[Values, int]:
            model.load_state_dict(message.content["arrays"].to_torch_state_dict())
            model.zero_grad()
            features, labels = dataset[:]
            loss_fn(model(features), labels).backward()
            torch.optim.SGD(model.parameters(), _LEARNING_RATE).step()
            return model.state_dict(), len(dataset)

        through_mods = client_update(_app_that_sends(mods, train), {}, config=config)
        return through_mods(model, dataset, loss_fn, server_round, state)

    return update


class _Nodes:
    """As much of a `Grid` as a strategy needs to choose its clients."""

    def __init__(self, count: int) -> None:
        self._count, self._asked = count, 0

    def get_node_ids(self) -> list[int]:
        self._asked += 1
        if self._asked > _MOST_POLLS:
            raise RuntimeError(f"The strategy waits for more than the {self._count} clients")
        return list(range(1, self._count + 1))


def strategy_aggregator(make_strategy: Callable[[], Any], *mods: Any) -> Function:
    """One round of a strategy, which is made anew for each run. Clients send through `mods`.

    The new global weights and the aggregated metrics count as released.
    """

    def aggregate(
        updates: list[Tensor], sizes: list[int], server_round: int, state: dict[str, Any]
    ) -> Values:
        def send(message: Message, context: Context) -> tuple[Values, int]:
            received = message.content["arrays"].to_torch_state_dict()["weights"]
            return {"weights": received + updates[context.node_id - 1]}, sizes[context.node_id - 1]

        with _as_a_task():
            if not state:
                state.update(strategy=make_strategy(), weights=torch.zeros_like(updates[0]))
            strategy, before, app = state["strategy"], state["weights"], _app_that_sends(mods, send)
            arrays = ArrayRecord({"weights": before})
            messages = strategy.configure_train(
                server_round, arrays, ConfigRecord(), _Nodes(len(updates))
            )
            replies = [
                _reply(app, each.content, _context(each.metadata.dst_node_id, {}, {}))
                for each in messages
            ]
            arrays, metrics = strategy.aggregate_train(server_round, replies)
        if arrays:
            state["weights"] = arrays.to_torch_state_dict()["weights"].float()
        return {"change": state["weights"] - before, "metrics": dict(metrics or {})}

    return aggregate
