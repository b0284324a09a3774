"""Newton's method on the posterior, and the removal of views that do not earn their cost."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search.evidence import Labels, Views, evidence
from distreg_dask.core.search.prior import Prior

_LONGEST_STEP = 2.0

# In nats per label. A loss of x nats per label is about a share x of the RMSE.
_TOLERANCE = 5e-5
_WORTH = 0.002


@dataclass(frozen=True, eq=False)
class Estimate:
    """A position, with the negative log-likelihood there and its first two derivatives."""

    views: Views
    kernel: str
    prior: Prior
    position: Array
    loss: float
    gradient: Array
    information: Array

    @property
    def objective(self) -> float:
        """The negative log-posterior."""
        return self.loss + self.prior.expand(self.position)[0]

    def newton_step(self) -> tuple[Array, float]:
        """A step of bounded length, and the gain that the whole step promises."""
        _, gradient, curvature = self.prior.expand(self.position)
        gradient += self.gradient
        # Logarithms add the gradient to the curvature, which matters to a weight bound for zero.
        curvature += self.information + np.diag(np.maximum(self.gradient, 0))
        free = np.where(
            gradient > 0, self.position > self.prior.lowest, self.position < self.prior.highest
        )
        step = np.zeros(len(gradient))
        step[free] = -np.linalg.solve(curvature[np.ix_(free, free)], gradient[free])
        return step / max(1.0, np.abs(step).max() / _LONGEST_STEP), -float(gradient @ step) / 2

    def without(self, view: int) -> tuple[float, Array]:
        """What removing a view would lose, and where the rest would move, to second order.

        The expansion is in relative changes of the weights, among which removal is −1.
        """
        curvature = self.information + self.prior.precision
        free = self.prior.lowest < self.prior.highest
        free[view] = False
        change = np.zeros(len(free))
        change[free] = np.linalg.solve(curvature[np.ix_(free, free)], self.information[free, view])
        change[view] = -1
        lost = self.gradient @ change + change @ self.information @ change / 2
        return float(lost), np.delete(self.position + np.log1p(np.maximum(change, -0.5)), view)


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

    def prune(self, estimate: Estimate, protected: int, first_weight: float | None) -> Estimate:
        """Remove, one at a time, the views that add little. The first `protected` stay."""
        allowance = _WORTH * self.n_labels
        while len(estimate.views) > max(1, protected):
            views = np.arange(len(estimate.views))
            weakest = min(views[protected:], key=lambda view: estimate.without(view)[0])
            lost, start = estimate.without(weakest)
            if lost >= allowance:
                break
            rest = estimate.views.select(np.delete(views, weakest))
            trial = self.climb(rest, estimate.kernel, first_weight, start)
            if trial.loss - estimate.loss >= allowance:
                break
            estimate = trial
        return estimate

    def _evaluate(self, views: Views, kernel: str, prior: Prior, position: Array) -> Estimate:
        self.evaluations += 1
        position = prior.clip(position)
        totals = 0.0, np.zeros_like(position), np.zeros_like(prior.precision)
        for labels in self.labels:
            loss, gradient, information = evidence(views, labels, kernel, position)
            totals = totals[0] + loss, totals[1] + gradient, totals[2] + information
        return Estimate(views, kernel, prior, position, *totals)
