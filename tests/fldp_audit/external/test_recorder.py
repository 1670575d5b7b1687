import json
import subprocess
import sys

import numpy as np
import torch
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from safetensors import safe_open
from torch import nn

from fldp_audit import UpdateRecorder, attack

X, Y = torch.randn(60, 8, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 2


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 160), nn.ReLU(), nn.Linear(160, 2))


def app_with(*mods):
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        model, arrays = net(), message.content["arrays"]
        model.load_state_dict(
            dict(zip(model.state_dict(), arrays.to_torch_state_dict().values(), strict=True))
        )
        arrays.clear()  # an app may write into its message
        nn.functional.cross_entropy(model(X[:3]), Y[:3]).backward()
        content = {
            "arrays": ArrayRecord([(e - e.grad).detach().numpy() for e in model.parameters()]),
            "extra": ArrayRecord({"mean": Array(np.asfortranarray(X[:2].numpy()))}),
            "metrics": MetricRecord({"num-examples": 3}),
        }
        return Message(RecordDict(content), reply_to=message)

    @app.train("failing")
    def failing(message, context):
        return Message(Error(1, "No data."), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        return Message(message.content, reply_to=message)

    return app


def call(app, round=1, kind="train"):
    content = {
        "arrays": ArrayRecord(net().state_dict()),
        "config": ConfigRecord({"server-round": round}),
    }
    message = Message(RecordDict(content), metadata=Metadata(1, "m", 0, 7, "", "", 0.0, 1e12, kind))
    return app(message, Context(1, 7, {"partition-id": 4}, RecordDict(), {}))


def test_what_the_mod_records_can_be_attacked(tmp_path):
    folder = tmp_path / "updates"
    assert call(app_with(UpdateRecorder(folder))).content == call(app_with()).content
    assert [each.stat().st_mode & 0o077 for each in (folder, *folder.rglob("*"))] == [0] * 5
    with safe_open(folder / "4/1/sent.safetensors", "pt") as sent:
        assert sent.get_tensor("extra/mean").equal(X[:2])
        assert json.loads(sent.metadata()["values"]) == {"metrics": {"num-examples": 3}}
    found = attack(net(), (X[:30], Y[:30]), (X[30:], Y[30:]), updates=folder, shadows=0)
    assert (found.outcome, found.findings[-1].whole, found.findings[-1].trials) == ("leak", 1, 3)
    assert any("also sent extra/mean" in each for each in found.not_examined)


def test_only_training_is_recorded_and_nothing_is_replaced_or_put_elsewhere(tmp_path):
    app = app_with(UpdateRecorder(tmp_path / "updates", client="north"))
    for round, kind in (1, "train"), (1, "train"), ("../../x", "train"), (2, "evaluate"):
        call(app, round, kind)
    assert call(app, 3, "train.failing").error.reason == "No data."
    found = sorted(str(e.parent.relative_to(tmp_path)) for e in tmp_path.rglob("sent.*"))
    assert found == [f"updates/north/{each}" for each in ("1", "1-2", "______x")]


def test_a_failure_to_record_leaves_the_reply_alone(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert call(app_with(UpdateRecorder(tmp_path / "file"))).content == call(app_with()).content
    assert "An update was not recorded" in caplog.text


def test_the_mod_imports_neither_flower_nor_torch():
    code = (
        "import sys; from fldp_audit import UpdateRecorder;"
        " print('flwr' in sys.modules, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False\n"
