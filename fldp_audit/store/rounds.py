"""Kept rounds as files. Updates are stored in half precision, each with its own scale, but for exhibits."""

import torch

from fldp_audit.federation.exhibits import Exhibit
from fldp_audit.federation.transcript import KeptRound
from fldp_audit.store.files import Files


def _file(number: int) -> str:
    return f"rounds/{number}.safetensors"


def write_round(private: Files, kept: KeptRound) -> None:
    scales = kept.updates.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    tensors = {
        "before": kept.before,
        "after": kept.after,
        "clients": torch.from_numpy(kept.clients),
        "scales": scales,
        "updates": (kept.updates / scales).half(),
    }
    private.write_tensors(_file(kept.number), tensors)


def has_round(private: Files, number: int) -> bool:
    return (private.path / _file(number)).is_file()


def read_round(private: Files, number: int, device: str) -> KeptRound:
    tensors = private.read_tensors(_file(number))
    before, after, updates, scales = (
        tensors[name].to(device) for name in ("before", "after", "updates", "scales")
    )
    return KeptRound(number, before, after, tensors["clients"].numpy(), updates.float() * scales)


def _exhibit_file(number: int) -> str:
    return f"rounds/exhibit-{number}.safetensors"


def write_exhibit(private: Files, exhibit: Exhibit) -> None:
    kept = exhibit.kept
    tensors = {
        "before": kept.before,
        "after": kept.after,
        "updates": kept.updates,
        "clients": torch.from_numpy(kept.clients),
        "draws": torch.from_numpy(exhibit.draws),
    }
    private.write_tensors(_exhibit_file(kept.number), tensors)


def read_exhibits(private: Files, numbers: list[int], device: str) -> list[Exhibit]:
    """Of those rounds that have one."""
    found = []
    for number in numbers:
        if (private.path / _exhibit_file(number)).is_file():
            tensors = private.read_tensors(_exhibit_file(number))
            before, after, updates = (tensors[e].to(device) for e in ("before", "after", "updates"))
            kept = KeptRound(number, before, after, tensors["clients"].numpy(), updates)
            found.append(Exhibit(kept, tensors["draws"].numpy()))
    return found
