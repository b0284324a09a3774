"""Minimising the search's loss plus its prior's penalty, by a damped quasi-Newton method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search.inputs import LabelPattern, ViewDistances
from distreg_dask.core.search.loss import Loss, loss_at
from distreg_dask.core.search.prior import Prior

_LONGEST_STEP = 2.0
_LONGEST_SECANT = 1.5  # Over a longer step, the old curvature says little about the new one.
_RESTART_SHIFT = np.log(400)  # Added to the log-weights, it divides the length scale by 20.

# These three are in nats per label.
_TOLERANCE = 1e-4  # A step that is predicted to gain less is not taken.
_RESTART_BELOW_GAIN = 0.15  # This gain explains about a quarter of the variance.
_REFIT_MARGIN = 0.05  # This loss is a twentieth of the error, more than a refit would recover.


@dataclass(frozen=True, eq=False)
class Iterate:
    """A point that the optimiser has evaluated: the settings, and the loss that they give.

    `position` is (θ₁, …, θ_V, log λ), where exp(θ_v) is the weight of view v.
    """

    views: ViewDistances
    kernel: str
    prior: Prior
    position: Array
    loss: Loss

    @property
    def objective(self) -> float:
        """The loss plus the prior's penalty, which is what the optimiser minimises."""
        return self.loss.value + self.prior.penalty(self.position).value

    def newton_step(self) -> tuple[Array, float]:
        """Return a Newton step cut to a bounded length, and the gain predicted for all of it."""
        total = self.loss + self.prior.penalty(self.position)
        # In logarithmic coordinates the curvature has an extra term, equal to the gradient. It
        # matters for a weight that is heading to zero.
        curvature = total.curvature + np.diag(np.maximum(self.loss.gradient, 0))
        can_fall, can_rise = self.position > self.prior.lowest, self.position < self.prior.highest
        free = np.where(total.gradient > 0, can_fall, can_rise)
        step = np.zeros(len(free))
        step[free] = -np.linalg.solve(curvature[np.ix_(free, free)], total.gradient[free])
        predicted_gain = -float(total.gradient @ step) / 2
        return step / max(1.0, np.abs(step).max() / _LONGEST_STEP), predicted_gain

    def with_bfgs_update(self, previous: "Iterate") -> "Iterate":
        """Return this iterate with the curvature of `previous`, updated by Powell's damped BFGS."""
        step = self.position - previous.position
        expected = previous.loss.curvature @ step
        observed = self.loss.gradient - previous.loss.gradient
        if np.abs(step).max() > _LONGEST_SECANT or step @ expected < 1e-9:
            return self
        shortfall = 1 - (step @ observed) / (step @ expected)
        observed = expected + (observed - expected) * 0.8 / max(0.8, shortfall)
        curvature = (
            previous.loss.curvature
            - np.outer(expected, expected) / (step @ expected)
            + np.outer(observed, observed) / (step @ observed)
        )
        return replace(self, loss=replace(self.loss, curvature=curvature))


@dataclass(eq=False)
class Optimiser:
    """A quasi-Newton search for the most probable settings, which counts its evaluations.

    Attributes
    ----------
    labels : sequence of LabelPattern
        The labels, in sets of targets that label the same bags.
    ridge : float or None
        The fixed λ, or None to choose it.
    steps : int
        The most steps in one minimisation.
    pilot : (Optimiser, int array), optional
        An optimiser for a subset of the bags, and the rows of that subset. It does the first, long
        minimisations at a fraction of the cost.
    """

    labels: Sequence[LabelPattern]
    n_bags: int
    ridge: float | None
    steps: int
    pilot: "tuple[Optimiser, Array] | None" = None
    evaluations: int = 0

    @property
    def n_labels(self) -> float:
        """The effective number of independent labels in the loss."""
        return sum(labels.n_effective * labels.n_independent for labels in self.labels)

    def best_kernel(
        self, views: ViewDistances, kernels: Sequence[str], first_weight: float | None
    ) -> Iterate:
        """Minimise under each of the `kernels`, and return the best result.

        `first_weight` fixes the weight of the first view, and with it the length scale.
        """
        prior = Prior.of(len(views), self.n_bags, first_weight, self.ridge)
        if self.pilot is None:
            found = self._minimise_each_kernel(views, kernels, first_weight)
        else:
            pilot, rows = self.pilot
            # The pilot has fewer bags, so its λ is scaled to keep nλ the same.
            shift = np.append(np.zeros(len(views)), np.log(len(rows) / self.n_bags))
            starts = [
                self._evaluate(views, approximate.kernel, prior, approximate.position + shift)
                for approximate in pilot._minimise_each_kernel(
                    views.subset(rows), kernels, first_weight
                )
            ]
            found = [self.converge(min(starts, key=lambda iterate: iterate.objective))]
        best = min(found, key=lambda iterate: iterate.objective)
        # A model that explains nothing has a loss of 0.
        if first_weight is None and -best.loss.value < _RESTART_BELOW_GAIN * self.n_labels:
            # At a long length scale, labels that vary quickly look like noise, and the gradient
            # does not lead to a shorter one. So the search starts again from a short one.
            start = prior.mean + np.append(np.full(len(views), _RESTART_SHIFT), 0)
            found.append(
                self._minimise(self._evaluate(views, kernels[-1], prior, start), self.steps)
            )
        return min(found, key=lambda iterate: iterate.objective)

    def refit_with_views(
        self, iterate: Iterate, kept: Array, start: Array, required_gain: float
    ) -> Iterate:
        """Refit for a few steps from the position `start`, with only the views at indices `kept`.

        The caller accepts the result if the loss rises by less than `required_gain`. An optimiser
        with a pilot takes no step if `start` is already acceptable, or is far from it.
        """
        prior = Prior.of(len(kept), self.n_bags, iterate.prior.first_weight, self.ridge)
        first = self._evaluate(iterate.views.select(kept), iterate.kernel, prior, start)
        loss_increase = first.loss.value - iterate.loss.value
        if (
            self.pilot
            and not required_gain <= loss_increase < required_gain + _REFIT_MARGIN * self.n_labels
        ):
            return first
        return self._minimise(first, -(-self.steps // 4))

    def converge(self, iterate: Iterate) -> Iterate:
        """Continue minimising from an iterate, with the full number of steps."""
        return self._minimise(iterate, self.steps)

    def _minimise_each_kernel(
        self, views: ViewDistances, kernels: Sequence[str], first_weight: float | None
    ) -> list[Iterate]:
        """Minimise under each kernel in turn, starting where the previous kernel ended."""
        prior = Prior.of(len(views), self.n_bags, first_weight, self.ridge)
        found: list[Iterate] = []
        for kernel in kernels:
            start = found[-1].position if found else prior.mean
            found.append(self._minimise(self._evaluate(views, kernel, prior, start), self.steps))
        return found

    def _minimise(self, best: Iterate, steps: int) -> Iterate:
        """Take up to `steps` damped Newton steps from `best`, and return the best iterate seen."""
        damping = 1.0
        for _ in range(steps):
            step, predicted_gain = best.newton_step()
            if predicted_gain * damping <= _TOLERANCE * self.n_labels:
                break
            position = best.position + damping * step
            trial = self._evaluate(best.views, best.kernel, best.prior, position)
            if trial.objective < best.objective:
                best, damping = trial.with_bfgs_update(best), min(1.0, 2 * damping)
            else:
                damping /= 3
        return best

    def _evaluate(
        self, views: ViewDistances, kernel: str, prior: Prior, position: Array
    ) -> Iterate:
        self.evaluations += 1
        position = prior.clip(position)
        zero = Loss(0.0, np.zeros_like(position), np.zeros_like(prior.precision))
        loss = sum((loss_at(position, views, labels, kernel) for labels in self.labels), zero)
        return Iterate(views, kernel, prior, position, loss)
