"""What the function would do with a model that has BatchNorm. It says nothing about the claim."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fldp_audit.verification.client import Client
from fldp_audit.verification.sent import values_of, weights_among
from fldp_audit.verification.subject import Crash, Run

_OFFSET = 1e6


def batch_norm_note(client: Client) -> str | None:
    """A note, if features far from zero show in the running mean that is sent."""
    rows, features = client.rows, 8
    model = nn.Sequential(
        nn.BatchNorm1d(features), nn.Linear(features, max(rows.outputs, default=1))
    )
    if not rows.outputs:
        model.append(nn.Flatten(0))
    dataset = TensorDataset(_OFFSET + torch.randn(len(rows), features), rows.labels)
    try:
        returned = values_of(client.invoke(Run(), model, dataset, rows.loss()), "")
    except Crash:  # refusing such a model is right
        return None
    sent = returned if weights_among(returned, model) else returned | values_of(model, "")
    if not any(each.shape == (features,) and each.min() > _OFFSET / 100 for each in sent.values()):
        return None
    return (
        "This would be unsafe with BatchNorm: the function trains such a model, and its running"
        " statistics carry the data past clipping and noise. The claim is not affected if your model"
        " has none. Give it with --model to have it examined."
    )
