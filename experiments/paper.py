"""The two studies of the paper on its three data sets, its way and ours.

The paper is "Federated learning with differential privacy", whose code is jan-kreischer/FedML_w_DP.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from fldp_audit import api
from fldp_audit.accountants import spend
from fldp_audit.experiments.notebook import Notebook, Result, Table
from fldp_audit.presentation import plotting
from fldp_audit.presentation.plain_text import counted
from fldp_audit.presentation.rounding import percent, rounded_down, rounded_up
from fldp_audit.store.contents import MEASUREMENTS
from fldp_audit.store.shared import SharedFolder

_DATA = "acute", "mnist", "femnist"
_WAYS = {"paper": "The paper's settings", "ours": "Our defaults"}
_SETTINGS = (1, None), (5, None), (10, None), (10, 10), (10, 50), (10, 100)  # clients, ε
_REPEATS = {"acute": 10}  # its 24 test rows say little in one run
# Accuracy after round 30 in the authors' notebooks, in the order of the settings.
_PUBLISHED = {
    "mnist": (0.989, 0.970, 0.958, 0.753, 0.752, 0.744),
    "femnist": (0.983, 0.941, 0.876, 0.133, 0.188, 0.226),
    "acute": (1.0, 1.0, 1.0, 0.375, 0.542, 0.292),
}


@dataclass(frozen=True)
class _Part:
    data: str
    way: str
    clients: int
    epsilon: int | None

    @property
    def name(self) -> str:
        setting = f"epsilon{self.epsilon}" if self.epsilon else f"clients{self.clients}"
        return f"{self.data}-{self.way}-{setting}"

    def options(self, quick: bool) -> dict[str, Any]:
        is_images = self.data != "acute"
        options: dict[str, Any] = {"data": self.data, "clients": self.clients}
        options |= {"epsilon": self.epsilon} if self.epsilon else {"no_privacy": True}
        if quick:
            options |= {"rounds": 2} | ({"max_records": 1000} if is_images else {})
        if self.way == "ours":  # on the paper's inputs, without an encoder or centring
            return options | {
                "model": "small-cnn" if is_images else "logreg",
                "centre_inputs": "no",
            }
        options = {"rounds": 30, "learning_rate": 0.01, "reserve": 0} | options
        options |= (
            {"model": "cnn", "batch_size": 128, "local_epochs": 1}
            if is_images
            else {"model": "logreg", "batch_size": 8, "local_epochs": 100}
        )
        if self.epsilon:
            largest = max(client.units for client in api.check(**options).plan.clients)
            options |= {
                "clip_norm": 1.2,
                "delta": 1 / (2 * largest),
                "large_delta": True,
                "budget": "per-round",
                "accountant": "rdp",
            }
        return options


def _measure(notebook: Notebook, part: _Part) -> Result:
    options, histories = part.options(notebook.quick), []
    for seed in range(1 if notebook.quick else _REPEATS.get(part.data, 1)):
        run = api.train(
            out=notebook.folder / "runs" / f"{part.name}-{seed}",
            resume=True,
            seed=seed,
            progress=notebook.progress,
            **options,
        )
        history = SharedFolder(run.folder).read(MEASUREMENTS).history
        histories.append([[e.round, e.metrics["accuracy"], e.metrics["loss"]] for e in history])
    rounds, accuracy, loss = np.mean(histories, axis=0).T.tolist()
    published = _PUBLISHED[part.data][_SETTINGS.index((part.clients, part.epsilon))]
    result = vars(part) | {"accuracy": accuracy[-1], "published_accuracy": published}
    if part.epsilon:
        ledger = SharedFolder(run.folder).final_ledger()
        spent = max(
            spend([account.trained.events], ledger.delta).epsilon for account in ledger.accounts
        )
        seconds = 0.3 if notebook.quick else 6
        found = api.audit(
            run.folder,
            attack="canary",
            observer="server",
            audit_seconds=seconds,
            progress=notebook.progress,
        )
        assert found.headline
        result |= {
            "delta": ledger.delta,
            "noise_multiplier": ledger.worst_setting(None).noise_multiplier,
            "epsilon_spent": spent,
            "epsilon_lower_bound": found.headline.epsilon_lower_bound,
            "epsilon_mechanism_bound": found.headline.epsilon_mechanism_bound,
            "verdict": found.verdict,
        }
    return result | {"by_round": {"round": rounds, "accuracy": accuracy, "loss": loss}}


def _setting(result: Result) -> str:
    clients = counted(result["clients"], "client")
    return f"ε = {result['epsilon']}" if result["epsilon"] else f"No DP, {clients}"


def _draw(notebook: Notebook, data: str, results: list[Result]) -> None:
    with plotting.new_figure(9, 5.8) as figure:
        panels = figure.subplots(2, 2, sharex="col")
        for (row, measure), (column, way) in product(
            enumerate(("accuracy", "loss")), enumerate(_WAYS)
        ):
            axes = panels[row, column]
            for result in (each for each in results if each["way"] == way):
                style = plotting.series(_SETTINGS.index((result["clients"], result["epsilon"])))
                values = [float(value) for value in result["by_round"][measure]]
                axes.plot(result["by_round"]["round"], values, label=_setting(result), **style)
            axes.set_ylabel(f"Held-out {measure}")
            if measure == "loss":
                axes.set_xlabel("Round")
                continue
            axes.set(title=f"{data}: {_WAYS[way].lower()}", ylim=(None, 1.005))
            if axes.lines:
                axes.legend(loc="lower right")
        plotting.save(figure, notebook.folder / f"{data}.png")


def _row(result: Result) -> list[str]:
    return [
        _setting(result),
        result["way"],
        percent(result["published_accuracy"]),
        percent(result["accuracy"]),
        rounded_up(result.get("noise_multiplier")),
        rounded_up(result.get("epsilon_spent")),
        rounded_down(result.get("epsilon_lower_bound")),
        rounded_down(result.get("epsilon_mechanism_bound")),
    ]


def conduct(notebook: Notebook) -> list[Table]:
    parts = [_Part(data, way, *setting) for data in _DATA for setting in _SETTINGS for way in _WAYS]
    results = notebook.measure(
        {part.name: part for part in parts}, lambda _, part: _measure(notebook, part)
    )
    header = [
        "Setting",
        "Way",
        "Published",
        "Accuracy",
        "σ",
        "ε spent",
        "ε at least",
        "As stated mechanism",
    ]
    tables = []
    for data in _DATA:
        if own := [result for result in results if result["data"] == data]:
            _draw(notebook, data, own)
            tables.append(Table(data, header, [_row(result) for result in own], text_columns=2))
    return tables
