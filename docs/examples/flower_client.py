"""A Flower app with a common fault, and the two statements that let `verify` audit it.

It makes a new PrivacyEngine in every round, so the ε that it reports, 2.9, is one round's.
"""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader

from fldp_audit.flower.adapters import client_update

app = ClientApp()


def net():
    return nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2))


def load_data(partition):
    raise NotImplementedError("A real app reads its site's records here.")


@app.train()
def train(message, context):
    model = net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    engine = PrivacyEngine(accountant="rdp")  # the fault: it forgets the earlier rounds
    private_model, optimiser, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=load_data(context.node_config["partition-id"]),
        noise_multiplier=1.1,
        max_grad_norm=1.0,
    )
    for x, y in loader:
        optimiser.zero_grad()
        nn.functional.cross_entropy(private_model(x), y).backward()
        optimiser.step()
    metrics = MetricRecord(
        {"num-examples": len(loader.dataset), "epsilon": engine.get_epsilon(1e-5)}
    )
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}
    return Message(RecordDict(content), reply_to=message)


update = client_update(app, {f"{__name__}.load_data": lambda dataset: DataLoader(dataset, 100)})
