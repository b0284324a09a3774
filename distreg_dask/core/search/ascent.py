"""Newton's method on the posterior of the settings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search.evidence import Evidence, Labels, Views, weigh
from distreg_dask.core.search.prior import Prior

_LONGEST_STEP = 2.0
_TOLERANCE = 5e-5  # In nats per label.
_HALF_TRUST = 100  # The number of bags at which held-out error is half of a verdict.
_RIDGE_STRIDE = 0.7


@dataclass(frozen=True, eq=False)
class Estimate:
    """A position, with the evidence there."""

    views: Views
    kernel: str
    prior: Prior
    position: Array
    evidence: Evidence

    @property
    def objective(self) -> float:
        """The negative log-posterior."""
        return self.evidence.loss + self.prior.expand(self.position)[0]

    def newton_step(self) -> tuple[Array, float]:
        """A step of bounded length, and the gain that the whole step promises."""
        _, gradient, curvature = self.prior.expand(self.position)
        gradient += self.evidence.gradient
        # Logarithms add the gradient to the curvature, which matters to a weight bound for zero.
        curvature += self.evidence.information + np.diag(np.maximum(self.evidence.gradient, 0))
        free = np.where(
            gradient > 0, self.position > self.prior.lowest, self.position < self.prior.highest
        )
        step = np.zeros(len(gradient))
        step[free] = -np.linalg.solve(curvature[np.ix_(free, free)], gradient[free])
        return step / max(1.0, np.abs(step).max() / _LONGEST_STEP), -float(gradient @ step) / 2


@dataclass(eq=False)
class Ascent:
    """A search for the most probable settings, which counts its evaluations.

    Attributes
    ----------
    ridge : float, or None to choose it
    steps : int
        The most Newton steps in one climb.
    """

    labels: Sequence[Labels]
    n_bags: int
    ridge: float | None
    steps: int
    evaluations: int = 0

    @property
    def n_labels(self) -> float:
        """How many independent labels the likelihood rests on."""
        return sum(len(labels.rows) * labels.independent for labels in self.labels)

    def verdict(self, estimate: Estimate) -> float:
        """What decides between two modes, in nats. Lower is better.

        The likelihood also rewards a kernel for telling which labels are noisy, which predicts
        nothing. Held-out error does not, but is erratic on few bags, so it takes over gradually.
        """
        trust = self.n_bags / (self.n_bags + _HALF_TRUST)
        return trust * estimate.evidence.held_out + (1 - trust) * estimate.evidence.loss

    def climb(
        self, views: Views, kernel: str, first_weight: float | None, start: Array | None = None
    ) -> Estimate:
        """The mode of the posterior, from `start` or else from the mode of the prior."""
        prior = Prior.of(len(views), self.n_bags, first_weight, self.ridge)
        best = self._evaluate(views, kernel, prior, prior.mean if start is None else start)
        damping = 1.0
        for _ in range(self.steps):
            step, promised = best.newton_step()
            if promised * damping <= _TOLERANCE * self.n_labels:
                break
            trial = self._evaluate(views, kernel, prior, best.position + damping * step)
            if trial.objective < best.objective:
                best, damping = trial, min(1.0, 2 * damping)
            else:
                damping /= 3
        return best

    def best_kernel(
        self, views: Views, kernels: Sequence[str], first_weight: float | None
    ) -> Estimate:
        """Climb under each kernel, from where the last one ended, and keep the best."""
        found = [self.climb(views, kernels[0], first_weight)]
        for kernel in kernels[1:]:
            found.append(self.climb(views, kernel, first_weight, found[-1].position))
        return min(found, key=lambda estimate: self.verdict(self.polish(estimate)))

    def polish(self, estimate: Estimate) -> Estimate:
        """Walk the ridge while the verdict improves.

        The likelihood is content to interpolate labels that a larger ridge would predict better.
        """
        if self.ridge is not None:
            return estimate

        def cost(trial: Estimate) -> float:
            return self.verdict(trial) + trial.prior.expand(trial.position)[0]

        best = estimate
        for stride in (_RIDGE_STRIDE, -_RIDGE_STRIDE):
            for _ in range(self.steps):
                position = np.append(best.position[:-1], best.position[-1] + stride)
                trial = self._evaluate(best.views, best.kernel, best.prior, position)
                if cost(trial) >= cost(best):
                    break
                best = trial
            if best is not estimate:
                break
        return best

    def narrow(self, estimate: Estimate, kept: Array, start: Array) -> Estimate:
        """Climb again with only the views at the positions `kept`."""
        views = estimate.views.select(kept)
        return self.climb(views, estimate.kernel, estimate.prior.first_weight, start)

    def _evaluate(self, views: Views, kernel: str, prior: Prior, position: Array) -> Estimate:
        self.evaluations += 1
        position = prior.clip(position)
        total = Evidence(0.0, 0.0, np.zeros_like(position), np.zeros_like(prior.precision))
        for labels in self.labels:
            total = total.plus(weigh(views, labels, kernel, position))
        return Estimate(views, kernel, prior, position, total)
