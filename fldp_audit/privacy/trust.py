"""Where the noise goes, what each observer sees, and how a report words it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import Discriminator

from fldp_audit.common.errors import Refusal
from fldp_audit.common.serial import tag
from fldp_audit.presentation.plain_text import counted
from fldp_audit.study import OBSERVERS, Observer, PrivacyOptions


class Noise(NamedTuple):
    """Noise multipliers: of what each client adds, and of what the server adds to the sum."""

    client: float
    server: float

    def in_sum(self, clients: int) -> float:
        return math.hypot(self.client * math.sqrt(clients), self.server)


@dataclass(frozen=True)
class TrustModel(ABC):
    colluders: int = 1

    trusted: ClassVar[tuple[Observer, ...]] = ()  # against these there is no guarantee
    strongest_first: ClassVar[tuple[Observer, ...]] = OBSERVERS
    pools_noise: ClassVar[bool] = True  # only the sum over the clients has all the noise
    server_sees_updates: ClassVar[bool] = True
    hides_participants: ClassVar[bool] = False  # so that sampling clients amplifies privacy

    @classmethod
    def of(cls, options: PrivacyOptions) -> Self:
        if options.dropouts or options.dropout_rate:
            raise Refusal("--dropouts and --dropout-rate go with --trust distributed.")
        return cls(options.colluders)

    @property
    def tolerated_dropouts(self) -> int:
        return 0

    @abstractmethod
    def share_out(self, noise_multiplier: float, clients: int) -> Noise:
        """Who adds how much, when `clients` take part and the guarantee needs `noise_multiplier`."""

    @abstractmethod
    def counted_noise(self, noise: Noise, clients: int) -> float:
        """The noise multiplier that no untrusted observer can remove. It undoes `share_out`."""

    @abstractmethod
    def describe(self) -> str: ...

    def condition(self, *, is_real: bool) -> str:
        """What page one must add."""
        return ""


@dataclass(frozen=True)
class Local(TrustModel):
    type: Literal["local"] = tag("local")

    pools_noise = False

    def share_out(self, noise_multiplier: float, clients: int) -> Noise:
        return Noise(client=noise_multiplier, server=0.0)

    def counted_noise(self, noise: Noise, clients: int) -> float:
        return noise.client

    def describe(self) -> str:
        return (
            "Local. Each site adds its own noise and trusts nobody. The server sees each noisy"
            " update."
        )


@dataclass(frozen=True)
class Distributed(TrustModel):
    dropouts: int = 0
    type: Literal["distributed"] = tag("distributed")

    strongest_first = "client", "server", "public"
    server_sees_updates = False

    @classmethod
    def of(cls, options: PrivacyOptions) -> Self:
        return cls(options.colluders, options.dropouts)

    @property
    def tolerated_dropouts(self) -> int:
        return self.dropouts

    def honest_shares(self, clients: int) -> int:
        """Colluders know their own noise, and dropouts add none."""
        if clients <= self.colluders + self.dropouts:
            raise Refusal(
                f"Of {clients} clients a round, {self.colluders} may collude and {self.dropouts}"
                " drop out, which leaves no noise to count on."
            )
        return clients - self.colluders - self.dropouts

    def share_out(self, noise_multiplier: float, clients: int) -> Noise:
        return Noise(client=noise_multiplier / math.sqrt(self.honest_shares(clients)), server=0.0)

    def counted_noise(self, noise: Noise, clients: int) -> float:
        return noise.client * math.sqrt(self.honest_shares(clients))

    def describe(self) -> str:
        return (
            "Distributed. Each site adds a share of the noise, and the server sees only the sum."
            " The guarantee holds with at most"
            f" {counted(self.colluders, 'curious site')} in collusion and"
            f" {counted(self.dropouts, 'dropout')}; a round with more dropouts is not released."
        )

    def condition(self, *, is_real: bool) -> str:
        if is_real:
            return "Each site masked what it sent, so that the server saw only sums."
        return (
            "This relies on secure aggregation, which was simulated as an ideal sum. A deployment must"
            " provide it."
        )


@dataclass(frozen=True)
class Central(TrustModel):
    type: Literal["central"] = tag("central")

    trusted = ("server",)
    hides_participants = True

    def share_out(self, noise_multiplier: float, clients: int) -> Noise:
        return Noise(client=0.0, server=noise_multiplier)

    def counted_noise(self, noise: Noise, clients: int) -> float:
        return noise.server

    def describe(self) -> str:
        return (
            "Central. A trusted server sees the sites' updates without noise, and adds noise to"
            " their sum."
        )


_Models = Local | Distributed | Central
AnyTrustModel = Annotated[_Models, Discriminator("type")]


def choose_trust(options: PrivacyOptions) -> AnyTrustModel:
    by_name = {model.type: model for model in get_args(_Models)}
    chosen: AnyTrustModel = by_name[options.trust].of(options)
    return chosen
