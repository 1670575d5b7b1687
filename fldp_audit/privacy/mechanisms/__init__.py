"""Each mechanism holds its sampler, clipping and noise together with its event and its description."""

from typing import Annotated

from pydantic import Discriminator

from fldp_audit.privacy.mechanisms.base import ClientPlan, Mechanism, Outline
from fldp_audit.privacy.mechanisms.clipped_updates import ClippedUpdates
from fldp_audit.privacy.mechanisms.dp_sgd import DpSgd
from fldp_audit.privacy.mechanisms.noisy_counts import NoisyCounts
from fldp_audit.privacy.units import Unit

__all__ = [
    "AnyMechanism",
    "ClientPlan",
    "ClippedUpdates",
    "DpSgd",
    "Mechanism",
    "NoisyCounts",
    "Outline",
    "mechanism_for",
]

AnyMechanism = Annotated[DpSgd | ClippedUpdates, Discriminator("type")]


def mechanism_for(unit: Unit) -> type[AnyMechanism]:
    return ClippedUpdates if unit.is_whole_site else DpSgd
