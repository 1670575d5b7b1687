"""Products in full float32. With TF32 or bfloat16, a clipped record could pass the clip norm."""

import torch

from fldp_audit.common.errors import Refusal

_PROBE_SIZE = 256  # small products never use the coarser formats
_FINE = 1 + 2.0**-20  # which float32 holds, and those formats round to 1
_COARSE = (
    "Matrix products are rounded to less than float32, so the clip norm would not hold. Leave"
    " torch.autocast, and unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE and NVIDIA_TF32_OVERRIDE."
)


def use_full_precision() -> None:
    """For the whole process, since torch has no such setting for one thread."""
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise Refusal(_COARSE)
    backends = torch.backends
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for library in backends.cudnn, backends.mkldnn:
        library.conv.fp32_precision = library.rnn.fp32_precision = "ieee"


def refuse_coarse_products(device: torch.device) -> None:
    """An environment variable can overrule torch's settings, so a product is tried."""
    use_full_precision()
    fine = torch.full((_PROBE_SIZE, _PROBE_SIZE), _FINE, device=device)
    if not (fine @ torch.eye(_PROBE_SIZE, device=device)).float().equal(fine):
        raise Refusal(_COARSE)
