"""Privacy losses that are put together from those of simpler pairs."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from fldp_audit.accountants.losses import ROUNDING, GaussianLoss, Pieces, PrivacyLoss
from fldp_audit.common.arrays import Floats


def _joined(*parts: Pieces) -> Pieces:
    return Pieces(*(np.concatenate(column) for column in zip(*parts, strict=True)))


@dataclass(frozen=True)
class BranchedLoss:
    """A coin that does not depend on the data picks one of several pairs, and is revealed."""

    branches: tuple[tuple[float, PrivacyLoss], ...]  # each with an upper bound on its chance

    @property
    def highest(self) -> float:
        return max(loss.highest for _, loss in self.branches)

    def reverse(self) -> Self:
        return replace(self, branches=tuple((p, loss.reverse()) for p, loss in self.branches))

    def landmarks(self, spacing: float, tail: float, mesh: float) -> Floats:
        (_, likeliest), *others = sorted(self.branches, key=lambda branch: -branch[0])
        marks = likeliest.landmarks(spacing, tail, mesh)
        for chance, loss in others:
            if chance > 10 * tail:
                more = loss.landmarks(spacing, tail / chance, mesh)
                marks = np.concatenate((more[more < marks[0]], marks, more[more > marks[-1]]))
        return marks

    def pieces(self, edges: Floats) -> Pieces:
        parts = ((math.log(chance), loss.pieces(edges)) for chance, loss in self.branches)
        return _joined(
            *(
                pieces._replace(
                    log_mass=pieces.log_mass + log_chance,
                    mass_error=pieces.mass_error + ROUNDING * (1 - pieces.log_mass - log_chance),
                )
                for log_chance, pieces in parts
            )
        )


@dataclass(frozen=True)
class SymmetrisedLoss:
    """The least pair that dominates both directions of a sampled Gaussian at once.

    It keeps the outputs of positive loss, adds their mirror image, and puts the rest at a loss of
    0. Its trade-off function is C_q(G_μ) of Dong, Roth and Su 2022.
    """

    forward: GaussianLoss
    highest: float = math.inf

    def reverse(self) -> Self:
        return self

    def landmarks(self, spacing: float, tail: float, mesh: float) -> Floats:
        ways = self.forward.reverse(), self.forward
        below, above = (way.landmarks(spacing, tail, mesh) for way in ways)
        return np.concatenate((below[below < -mesh], [-mesh, 0.0], above[above > 0]))

    def pieces(self, edges: Floats) -> Pieces:
        cuts = np.unique(np.append(np.abs(edges), 0.0))
        both = self.forward.pieces(cuts)
        positive = both.cell > 0
        log_mass, loss, mass_error, loss_error = (column[positive] for column in both[1:])
        start = cuts[both.cell[positive] - 1]
        mirror_error = mass_error + loss_error + ROUNDING * (loss - log_mass)
        advantage = special.erf(1 / (math.sqrt(8) * self.forward.sigma))
        log_rest = np.log([(1 - self.forward.sample_rate) * advantage])
        at_zero = np.searchsorted(edges, [0.0])
        return _joined(
            Pieces(np.searchsorted(edges, start, "right"), log_mass, loss, mass_error, loss_error),
            Pieces(
                np.searchsorted(edges, -start), log_mass - loss, -loss, mirror_error, loss_error
            ),
            Pieces(at_zero, log_rest, np.zeros(1), ROUNDING * (2 - log_rest), np.zeros(1)),
        )
