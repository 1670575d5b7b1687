"""Kept rounds as files. Updates are stored in half precision, each with its own scale."""

import torch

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
