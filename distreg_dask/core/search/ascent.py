"""A quasi-Newton climb to the most probable settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search.evidence import TargetGroup, Views
from distreg_dask.core.search.loss import Loss, loss_at
from distreg_dask.core.search.prior import Prior

_LONGEST_STEP = 2.0
_LONGEST_SECANT = 1.5  # Over a longer step, the old curvature says little about the new one.
_TOLERANCE = 1e-4  # In nats per label.
_LITTLE_GAIN = 0.15  # Likewise: about a quarter of the variance.
_HOPELESS = 0.05  # Likewise: a twentieth of the error.
_CLOSER = np.log(400)  # A length scale twenty times shorter.


@dataclass(frozen=True, eq=False)
class Estimate:
    """A position, and the loss there."""

    views: Views
    kernel: str
    prior: Prior
    position: Array
    loss: Loss

    @property
    def objective(self) -> float:
        """The loss and the prior's penalty together."""
        return self.loss.value + self.prior.penalty(self.position).value

    def newton_step(self) -> tuple[Array, float]:
        """A step of bounded length, and the gain that the whole step promises."""
        total = self.loss + self.prior.penalty(self.position)
        # Logarithms add the gradient to the curvature, which matters to a weight bound for zero.
        curvature = total.curvature + np.diag(np.maximum(self.loss.gradient, 0))
        can_fall, can_rise = self.position > self.prior.lowest, self.position < self.prior.highest
        free = np.where(total.gradient > 0, can_fall, can_rise)
        step = np.zeros(len(free))
        step[free] = -np.linalg.solve(curvature[np.ix_(free, free)], total.gradient[free])
        promised = -float(total.gradient @ step) / 2
        return step / max(1.0, np.abs(step).max() / _LONGEST_STEP), promised

    def after(self, previous: "Estimate") -> "Estimate":
        """This estimate, with the curvature that the step to it revealed: Powell's damped BFGS."""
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
class Ascent:
    """A search for the most probable settings, which counts its evaluations.

    Attributes
    ----------
    ridge : float, or None to choose it
    steps : int
        The most steps in one climb.
    pilot : a search on some of the bags, and their rows
        It makes the first, long climbs, at a fraction of the cost.
    """

    labels: Sequence[TargetGroup]
    n_bags: int
    ridge: float | None
    steps: int
    pilot: "tuple[Ascent, Array] | None" = None
    evaluations: int = 0

    @property
    def n_labels(self) -> float:
        """How many independent labels the loss rests on."""
        return sum(len(labels.rows) * labels.independent for labels in self.labels)

    def best_kernel(
        self, views: Views, kernels: Sequence[str], first_weight: float | None
    ) -> Estimate:
        """Climb under each kernel, and keep the best."""
        prior = Prior.of(len(views), self.n_bags, first_weight, self.ridge)
        if self.pilot is None:
            found = self._each_kernel(views, kernels, first_weight)
        else:
            pilot, rows = self.pilot
            shift = np.append(np.zeros(len(views)), np.log(len(rows) / self.n_bags))  # Keeps nλ.
            starts = [
                self._evaluate(views, rough.kernel, prior, rough.position + shift)
                for rough in pilot._each_kernel(views.among(rows), kernels, first_weight)
            ]
            found = [self.settle(min(starts, key=lambda estimate: estimate.objective))]
        best = min(found, key=lambda estimate: estimate.objective)
        if first_weight is None and self._gain(best) < _LITTLE_GAIN * self.n_labels:
            # Labels that vary quickly look like noise from afar, and no slope leads to them.
            start = prior.mean + np.append(np.full(len(views), _CLOSER), 0)
            found.append(self._climb(self._evaluate(views, kernels[-1], prior, start), self.steps))
        return min(found, key=lambda estimate: estimate.objective)

    def narrow(self, estimate: Estimate, kept: Array, start: Array, fee: float) -> Estimate:
        """A short climb with only the views at the positions `kept`, to lose less than `fee`.

        A search with a pilot does not climb if the start succeeds already, or fails by far.
        """
        prior = Prior.of(len(kept), self.n_bags, estimate.prior.first_weight, self.ridge)
        first = self._evaluate(estimate.views.select(kept), estimate.kernel, prior, start)
        lost = first.loss.value - estimate.loss.value
        if self.pilot and not fee <= lost < fee + _HOPELESS * self.n_labels:
            return first
        return self._climb(first, -(-self.steps // 4))

    def settle(self, estimate: Estimate) -> Estimate:
        """Finish a climb that was cut short."""
        return self._climb(estimate, self.steps)

    def _each_kernel(
        self, views: Views, kernels: Sequence[str], first_weight: float | None
    ) -> list[Estimate]:
        """A climb under each kernel, from where the last one ended."""
        prior = Prior.of(len(views), self.n_bags, first_weight, self.ridge)
        found: list[Estimate] = []
        for kernel in kernels:
            start = found[-1].position if found else prior.mean
            found.append(self._climb(self._evaluate(views, kernel, prior, start), self.steps))
        return found

    def _gain(self, estimate: Estimate) -> float:
        """The nats by which an estimate beats a model that explains nothing."""
        nothing = sum(
            len(labels.rows)
            * labels.independent
            / 2
            * np.log(np.vdot(labels.values, labels.values))
            for labels in self.labels
        )
        return float(nothing - estimate.loss.value)

    def _climb(self, best: Estimate, steps: int) -> Estimate:
        damping = 1.0
        for _ in range(steps):
            step, promised = best.newton_step()
            if promised * damping <= _TOLERANCE * self.n_labels:
                break
            position = best.position + damping * step
            trial = self._evaluate(best.views, best.kernel, best.prior, position)
            if trial.objective < best.objective:
                best, damping = trial.after(best), min(1.0, 2 * damping)
            else:
                damping /= 3
        return best

    def _evaluate(self, views: Views, kernel: str, prior: Prior, position: Array) -> Estimate:
        self.evaluations += 1
        position = prior.clip(position)
        nothing = Loss(0.0, np.zeros_like(position), np.zeros_like(prior.precision))
        loss = sum((loss_at(position, views, labels, kernel) for labels in self.labels), nothing)
        return Estimate(views, kernel, prior, position, loss)
