"""Clipping and noise for whole vectors of weights, one in each row."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fldp_audit.engine.backend import clip_factors
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.record_gradients import squared_lengths


def clipped(vectors: Tensor, clip_norm: float) -> Tensor:
    """Guarantee: each row of the result has norm at most `clip_norm`, even where it held NaN."""
    vectors = vectors.nan_to_num(0, 0, 0)
    return vectors.mul_(clip_factors(squared_lengths(vectors), clip_norm)[:, None])


def noise_like(vectors: Tensor, stds: ArrayLike) -> Tensor:
    """Fresh Gaussian noise, with one standard deviation or one for each row."""
    scale = np.asarray(stds, np.float32).reshape(-1, 1)
    if not scale.any():
        return torch.zeros_like(vectors)
    noise = torch.from_numpy(SecureRandom().normal(tuple(vectors.shape)) * scale)
    return noise.to(vectors.device)
