"""Kept rounds as files. Updates are stored in half precision, each with its own scale."""

import torch
from torch import Tensor

from fldp_audit.federation.watching import KeptRound
from fldp_audit.store.folder import RunFolder


def _file(number: int) -> str:
    return f"private/rounds/{number}.safetensors"


def packed(kept: KeptRound) -> tuple[str, dict[str, Tensor]]:
    scales = kept.updates.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    return _file(kept.number), {
        "before": kept.before,
        "after": kept.after,
        "clients": torch.from_numpy(kept.clients),
        "scales": scales,
        "updates": (kept.updates / scales).half(),
    }


def read_round(folder: RunFolder, number: int, device: str) -> KeptRound:
    tensors, _ = folder.read_tensors(_file(number))
    before, after, updates, scales = (
        tensors[name].to(device) for name in ("before", "after", "updates", "scales")
    )
    return KeptRound(number, before, after, tensors["clients"].numpy(), updates.float() * scales)
