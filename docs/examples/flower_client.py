"""A client in the shape of Flower's NumPyClient, with a common fault.

It makes a new PrivacyEngine in every round, so the ε that it reports, 2.9, is one round's.
"""

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader


class Client:
    def __init__(self, model, dataset, loss_fn):
        self.model, self.dataset, self.loss_fn = model, dataset, loss_fn

    def get_parameters(self, config):
        return [value.numpy().copy() for value in self.model.state_dict().values()]

    def fit(self, parameters, config):
        values = map(torch.from_numpy, parameters)
        self.model.load_state_dict(dict(zip(self.model.state_dict(), values, strict=True)))
        engine = PrivacyEngine(accountant="rdp")  # the fault: it forgets the earlier rounds
        model, optimiser, loader = engine.make_private(
            module=self.model,
            optimizer=torch.optim.SGD(self.model.parameters(), lr=0.1),
            data_loader=DataLoader(self.dataset, batch_size=100),
            noise_multiplier=1.1,
            max_grad_norm=1.0,
        )
        for x, y in loader:
            optimiser.zero_grad()
            self.loss_fn(model(x), y).backward()
            optimiser.step()
        model.to_standard_module()
        metrics = {"epsilon": engine.get_epsilon(config["delta"])} if "delta" in config else {}
        return self.get_parameters(config), len(self.dataset), metrics


def update(model, dataset, loss_fn):
    client = Client(model, dataset, loss_fn)
    client.fit(client.get_parameters({}), {})
