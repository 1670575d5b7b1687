"""Faults of released packages, met through their public interfaces, with their repaired forms."""

import math
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fldp_audit.accountants import Scheme, calibrate
from fldp_audit.experiments.verifying.cases import DELTA, Case, claim, stated

_RECORDS, _BATCH, _ROUNDS, _NOISE = 500, 100, 10, 1.3
_RATE, _STEPS = _BATCH / _RECORDS, _RECORDS // _BATCH
_SMALL_CLIP_NORM, _COUNT_NOISE, _TOKENS = 0.05, 1.0, 32
_ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.01,
    "max_clipbound": 10.0,
    "min_clipbound": 0.1,
    "unclipped_num_std": _COUNT_NOISE,
}


class _OverTokens(nn.Module):
    """A dense layer on each of many positions, as in a transformer."""

    def __init__(self, shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.layer = nn.Linear(shape[0], outputs)

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.layer(x[:, None].repeat(1, _TOKENS, 1))
        return outputs.mean(dim=1)


def _opacus(model: nn.Module, dataset: Any, loss_fn: Any, **options: Any) -> Any:
    """One round. It returns the engine, for `_reported`."""
    from opacus import PrivacyEngine

    engine, is_ghost = PrivacyEngine(), options.get("grad_sample_mode") == "ghost"
    is_early_ghost = is_ghost and version("opacus") == "1.5.2"  # its caller runs both passes back
    private, optimiser, *criterion, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(dataset, _BATCH),
        noise_multiplier=_NOISE,
        **{"max_grad_norm": 1.0, **options},
        **({"clipping": "ghost"} if is_early_ghost else {"criterion": loss_fn} if is_ghost else {}),
    )
    for x, y in loader:
        optimiser.zero_grad()
        optimiser.unclipped_num = 0.0  # before 1.6 adaptive clipping fails on its own integer
        if is_early_ghost:
            from opacus.utils.fast_gradient_clipping_utils import double_backward

            double_backward(
                private, optimiser, nn.functional.cross_entropy(private(x), y, reduction="none")
            )
        else:
            next(iter(criterion), loss_fn)(private(x), y).backward()
        optimiser.step()
    private.remove_hooks()
    return engine


def _trains(**options: Any) -> Any:
    def update(model: nn.Module, dataset: Any, loss_fn: Any) -> None:
        _opacus(model, dataset, loss_fn, **options)

    return update


def _reported(rounds: int, **options: Any) -> dict[str, Any]:
    """The claim that follows from what Opacus tells its accountant in `rounds` rounds."""
    dataset = torch.utils.data.TensorDataset(torch.randn(_RECORDS, 2), torch.zeros(_RECORDS).long())
    ((noise, rate, steps),) = _opacus(
        nn.Linear(2, 2), dataset, nn.CrossEntropyLoss(), **options
    ).accountant.history
    return claim(rate, float(noise), steps, rounds) | {"rounds": _ROUNDS}


def _of_opacus() -> dict[str, Case]:
    release = tuple(map(int, version("opacus").split(".")[:3]))
    name = f"Opacus {version('opacus')}"
    both = {"records": _RECORDS} | stated(_RATE, _NOISE, _STEPS)
    honest = both | claim(_RATE, _NOISE, _STEPS, _ROUNDS)
    ghost = _trains(grad_sample_mode="ghost", max_grad_norm=_SMALL_CLIP_NORM)
    # Opacus counts the bits as centred, and splits its noise multiplier between gradients and count.
    split = Scheme(count_noise_multiplier=2 * _COUNT_NOISE)
    adaptive = stated(_RATE, (_NOISE**-2 - (2 * _COUNT_NOISE) ** -2) ** -0.5, _STEPS)
    adaptive["count_noise_multiplier"] = split.count_noise_multiplier
    cases = {
        "one-round": Case(
            "A new engine in each round, and its ε reported", _trains(), both | _reported(1)
        ),
        "all-rounds": Case(
            "The same, with all rounds counted", _trains(), both | _reported(_ROUNDS), True
        ),
        "ghost-clip-norm": Case(
            "Ghost clipping at a clip norm below 1", ghost, honest, release >= (1, 5, 3)
        ),
        "ghost-bias": Case(
            "Ghost clipping of a bias over many positions",
            ghost,
            honest | {"model": _OverTokens},
            release >= (1, 5, 4),
        ),
        "adaptive": Case(
            "Adaptive clipping, with its accountant's ε",
            _trains(**_ADAPTIVE),
            both | adaptive | _reported(_ROUNDS, **_ADAPTIVE),
            release >= (1, 6),
        ),
    }
    return {
        f"opacus-{version('opacus')}-{key}": Case(
            f"{name}: {e.title}", e.function, e.options, e.is_honest
        )
        for key, e in cases.items()
    }


def _of_flower() -> dict[str, Case]:
    from flwr.clientapp.mod import LocalDpMod
    from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

    from fldp_audit.flower.adapters import mod_update, strategy_aggregator

    name = f"Flower {version('flwr')}"
    local = {"records": 50, "unit": "client", "rounds": 1, "epsilon": 20, "delta": DELTA}
    classical = math.sqrt(2 * math.log(1.25 / DELTA)) / 20
    needed = calibrate(sample_rate=1, epsilon=20, steps=1, delta=DELTA)
    server = claim(1, 3.0, 1, 5) | {"aggregator": True, "clients": 4}

    def clipping() -> Any:
        return DifferentialPrivacyServerSideFixedClipping(FedAvg(), 3.0, 1.0, server["clients"])

    def with_equal_weights(
        updates: list[Tensor], _: list[int], server_round: int, state: dict[str, Any]
    ) -> Any:
        return strategy_aggregator(clipping)(updates, [1] * len(updates), server_round, state)

    local_mod = partial(LocalDpMod, 1.0, epsilon=20, delta=DELTA)
    return {
        "flower-local": Case(f"{name}: `LocalDpMod` at ε = 20", mod_update(local_mod(1.0)), local),
        "flower-local-repaired": Case(
            f"{name}: The same, with the noise that ε = 20 needs",
            mod_update(local_mod(needed / classical)),
            local,
            True,
        ),
        "flower-weights": Case(
            f"{name}: Fixed clipping, weighed by `num-examples`",
            strategy_aggregator(clipping),
            server,
        ),
        "flower-weights-repaired": Case(
            f"{name}: The same, with equal weights", with_equal_weights, server, True
        ),
    }


def released() -> dict[str, Case]:
    """For the releases that are installed."""
    return _of_opacus() | (_of_flower() if find_spec("flwr") else {})
