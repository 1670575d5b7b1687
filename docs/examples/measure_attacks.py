"""The tables of docs/models-from-elsewhere.md. Run it with the path of UCI's adult.data."""

import sys
import warnings
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from opacus import PrivacyEngine
from safetensors.torch import save_file
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fldp_audit import attack
from fldp_audit.findings import AttributeFinding, MembershipFinding, ReconstructionFinding

NAMES = ["age", "work", "weight", "school", "years", "marital", "job", "family", "race", "sex"]
NAMES += ["gain", "loss", "hours", "country", "income"]
ADULT = pd.read_csv(sys.argv[1], names=NAMES, skipinitialspace=True)
ENCODER = make_column_transformer(
    (StandardScaler(), make_column_selector(dtype_include="number")),
    remainder=OneHotEncoder(sparse_output=False),
).fit(ADULT[NAMES[:-1]])
RUNS, HONEST_RUNS = 3, 100


def network():
    width = len(ENCODER.get_feature_names_out())
    hidden = nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(128, 2))


def train(rows, *, batch, rounds, steps=None, epsilon=None, folder=None):
    """One client, whose round is an epoch or that many steps."""
    x = torch.tensor(ENCODER.transform(rows)).float()
    y = torch.tensor((rows.income == ">50K").tolist()).long()
    model, loader = network(), DataLoader(TensorDataset(x, y), batch, shuffle=True)
    optimiser = torch.optim.SGD(model.parameters(), 0.2)
    if epsilon:
        model, optimiser, loader = PrivacyEngine(accountant="rdp").make_private_with_epsilon(
            module=model,
            optimizer=optimiser,
            data_loader=loader,
            target_epsilon=epsilon,
            target_delta=1e-5,
            epochs=rounds,
            max_grad_norm=1.0,
        )
    for number in range(rounds):
        received = deepcopy(model.state_dict())
        for inputs, labels in list(loader)[:steps]:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
        if folder:
            (place := Path(folder, str(number))).mkdir()
            save_file(received, place / "received.safetensors")
            save_file(model.state_dict(), place / "sent.safetensors")
    return model


def attacked(model, members, others, **options):
    return attack(model, members, others, label="income", preprocess=ENCODER.transform, **options)


def measure(seed, epsilon=None, **training):
    torch.manual_seed(seed)
    rows = ADULT.sample(2000, random_state=seed)
    claim = {"epsilon": epsilon, "delta": 1e-5, "clip_norm": 1.0} if epsilon else {}
    with TemporaryDirectory() as folder:
        model = train(rows[:1000], epsilon=epsilon, folder=folder, **training)
        found = attacked(model, rows[:1000], rows[1000:], sensitive="sex", updates=folder, **claim)
    values = {"accuracy": found.fit.non_members, "leak": found.outcome == "leak"}
    for each in found.of_family(MembershipFinding):
        values |= {f"{each.attack} AUC": each.auc, f"{each.attack} TPR": each.tpr_at_1pct_fpr}
    for each in found.of_family(AttributeFinding) + found.of_family(ReconstructionFinding):
        name = f"{each.attack} by {each.observer}"
        values |= {name: each.success, f"{name}, baseline": each.baseline}
    return values


def alarms(seed):
    """The model and its update are made from rows that are in neither table."""
    torch.manual_seed(seed)
    rows = ADULT.sample(1000, random_state=seed)
    with TemporaryDirectory() as folder:
        model = train(rows[600:], batch=8, rounds=4, steps=1, folder=folder)
        found = attacked(
            model, rows[:400], rows[400:600], sensitive="sex", updates=folder, shadows=4
        )
    older = ADULT.drop(rows.index).query("age > 24").sample(200, random_state=seed)
    shifted = attacked(model, rows[:400], older, shadows=0)
    return {
        "a leak": found.outcome == "leak",
        "the tables differ": found.shift.tables_differ,
        "the tables differ, with no non-member under 25": shifted.shift.tables_differ,
    }


warnings.simplefilter("ignore")
CASES = {
    "plain": {"batch": 50, "rounds": 40},
    "ε = 8": {"batch": 50, "rounds": 40, "epsilon": 8},
    "ε = 1": {"batch": 50, "rounds": 40, "epsilon": 1},
    "one step of 8": {"batch": 8, "rounds": 40, "steps": 1},
}
means = {
    name: pd.DataFrame(measure(seed, **case) for seed in range(RUNS)).mean()
    for name, case in CASES.items()
}
print(pd.DataFrame(means).round(3).to_string(), flush=True)
print(pd.DataFrame(map(alarms, range(HONEST_RUNS))).sum().to_string())
