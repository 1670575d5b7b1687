"""From a composition's transform to bounds on its privacy profile."""

import math
from functools import cached_property

import numpy as np

from fldp_audit.accountants.losses import ROUNDING
from fldp_audit.accountants.prv.grid import SHARE_BELOW, Grid
from fldp_audit.accountants.prv.lattice import LOG_VANISHED, Spectrum, transform_error
from fldp_audit.common.arrays import Floats


def _invert(spectrum: Spectrum, size: int) -> tuple[Floats, Floats]:
    """Each row's tilted masses, and how far any one of them may be off."""
    log_magnitude, phase, relative_error = spectrum.transform
    magnitude = np.exp(log_magnitude)
    error = magnitude * (np.minimum(relative_error, 2) + transform_error(size))
    uniform = 2 * error.sum(axis=1, keepdims=True) / size + math.exp(LOG_VANISHED)
    return np.fft.irfft(magnitude * np.exp(1j * phase), size), uniform


def _log_tails(masses: Floats, grid: Grid, extra_tilt: int) -> Floats:
    """log Σ masses[j] exp(-tilt offsets[j]) over j >= k, for each k. It overwrites `masses`."""
    tilt = grid.tilt + extra_tilt
    with np.errstate(divide="ignore"):
        if tilt * grid.offsets[-1] < 600:
            masses *= grid.discounts[extra_tilt]
            tails: Floats = masses[::-1].cumsum()
            return np.log(tails, out=tails)[::-1]
        return np.logaddexp.accumulate((np.log(masses) - tilt * grid.offsets)[::-1])[::-1]


def _best_epsilon(p: Floats, log_q: Floats, delta: float) -> float:
    """The least ε with p - exp(ε) q <= δ for every test (p, q)."""
    above = p > delta
    return float((np.log(p[above] - delta) - log_q[above]).max(initial=-np.inf))


class Window:
    """The composed loss over one period of the grid, placed around the ε of interest.

    δ(ε) is the largest P(S) - exp(ε) Q(S) over tests S that reject at high loss. Upper bounds use
    the dominating pair, lower bounds the same tests on the true pair.
    """

    def __init__(self, spectrum: Spectrum, grid: Grid, around: float) -> None:
        self.spectrum, self.grid = spectrum, grid
        self.period = grid.size * grid.mesh
        first = max(math.floor((around - SHARE_BELOW * self.period) / grid.mesh), -1)
        self.start = first * grid.mesh
        masses, self.uniform_error = _invert(spectrum, grid.size)
        turn = first % grid.size
        self.masses = np.concatenate((masses[:, turn:], masses[:, :turn]), axis=1)
        reach = (grid.flanks[1] + 1) * (abs(self.start) + self.period)
        self.rounding = ROUNDING * (grid.size + reach + float(np.abs(spectrum.log_scale).max()))

    def _tails(self, row: int, side: int, extra_tilt: int) -> Floats:
        """The log mass from each point on, rounded up for a `side` of 1 and down for -1."""
        tilt = self.grid.tilt + extra_tilt
        masses = np.maximum(self.masses[row] + side * self.uniform_error[row], 0)
        scale = self.spectrum.log_scale[row] - tilt * self.start
        return np.asarray(_log_tails(masses, self.grid, extra_tilt) + scale)

    def _log_chernoff(self, flank: int, at: Floats | float) -> Floats:
        """A bound on log P(loss >= at)."""
        log_moment = self.spectrum.log_flanks[flank] + self.rounding
        return np.asarray(log_moment - self.grid.flanks[flank] * at)

    @cached_property
    def _dominating(self) -> tuple[Floats, Floats]:
        """Wrapping around only adds mass to the window, and what lies above it counts in full."""
        inflate = self.spectrum.mass_error
        if not inflate < 1:  # round-off has left nothing to go by
            return np.ones(self.grid.size + 1), np.full(self.grid.size + 1, -np.inf)
        beyond = math.exp(min(float(self._log_chernoff(1, self.start + self.period)), 0))
        escaped = (beyond - math.expm1(self.spectrum.log_finite)) * math.exp(inflate)
        p = (
            np.exp(
                np.minimum(self._tails(row=0, side=1, extra_tilt=0) + inflate + self.rounding, 600)
            )
            + escaped
        )
        log_q = (
            self._tails(row=0, side=1, extra_tilt=1)
            + inflate
            - self.rounding
            - self.spectrum.loss_error
        )
        return np.concatenate((p, [escaped])), np.concatenate((log_q, [-np.inf]))

    @property
    def valid_from(self) -> float:
        """The window says nothing about δ at a smaller ε."""
        return self.start + self.spectrum.loss_error

    @property
    def resolution(self) -> float:
        """The part of a bracket on ε that no finer grid would remove."""
        return 4 * (self.spectrum.mass_error + self.spectrum.loss_error + self.rounding)

    def upper_epsilon(self, delta: float) -> float:
        return max(_best_epsilon(*self._dominating, delta), self.valid_from, 0.0)

    def lower_epsilon(self, delta: float) -> float:
        """From tests that reject inside the window from some point on."""
        losses, inflate = self.start + self.grid.offsets, self.spectrum.mass_error + self.rounding
        if not inflate < 1:
            return 0.0
        p = np.exp(np.minimum(self._tails(row=0, side=-1, extra_tilt=0) - inflate, 600))
        for flank in (0, 1):
            gap = abs(self.grid.flanks[flank] - self.grid.tilt) * self.period
            log_wrapped = self._log_chernoff(flank, losses) - gap - math.log(-math.expm1(-gap))
            p -= np.exp(np.minimum(log_wrapped, 601))
        log_q = self._tails(row=1, side=1, extra_tilt=1) + inflate
        best = _best_epsilon(p, log_q, delta)
        # The tests may also reject whenever a step was rounded up to infinity.
        infinite_p = -math.expm1(self.spectrum.log_finite * math.exp(-inflate))
        if infinite_p > 1e-4 * delta:
            log_infinite_q = math.log(self.spectrum.infinite_under_q + 1e-300) + inflate
            best = max(
                best, _best_epsilon(p + infinite_p, np.logaddexp(log_q, log_infinite_q), delta)
            )
        return max(best, 0.0)

    def upper_delta(self, epsilons: Floats) -> Floats:
        p, log_q = self._dominating
        # The best test rejects every loss above ε; its neighbours cover round-off in the index.
        first = np.ceil((epsilons - self.valid_from) / self.grid.mesh)
        tests = np.clip(first + np.array([[-1], [0], [1]]), 0, self.grid.size).astype(np.intp)
        deltas = (p[tests] - np.exp(np.minimum(log_q[tests] + epsilons, 700))).max(axis=0)
        return np.where(epsilons >= self.valid_from, np.clip(deltas, p[-1], 1), 1.0)
