"""Whether the populations that a model points to would be found again, by cross-validation.

Folds share most of their training bags, so they also agree on an accident of the labels. A stable
population must therefore pass two more tests: its share of a bag follows the bag's label, and the
folds' models predict bags that they have not seen.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from distreg_dask.analysis.backtest import Backtest
from distreg_dask.analysis.evaluate import CrossValidation, Evaluation
from distreg_dask.analysis.splits import make_folds, require_training_labels
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.influence.populations import InfluenceSample
from distreg_dask.core.table import positions
from distreg_dask.errors import InputError
from distreg_dask.pipeline.explain.driver import ExplainResult, explain
from distreg_dask.pipeline.explain.populations import (
    FoundPopulation,
    Population,
    find_populations,
    outputs_of,
)
from distreg_dask.pipeline.fit.inputs import labels_of, settings_of
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.run import Run

FOLDS = 5
_MAX_BAGS = 1000
_MAX_POINTS = 10_000_000
_MIN_BAGS = 100  # This many bags are used even if they exceed the limit on points.
# The one-sided test of a share against the labels is strict, since its population was chosen.
_LEVEL = 0.001
_FEWEST_UNITS = 20  # With fewer independent bags, no share can be sure to pass that test.

ONLY_A_SAMPLE = PredictRequest(keep_table=False)


def cross_validation_of(run: Run, catalog: Catalog, model: Model, folds: int) -> CrossValidation:
    """Return the cross-validation of a model's settings on a bounded sample of labelled bags."""
    asked = settings_of(run.store, model)
    targets = {"target": tuple(target.name for target in model.targets)}
    settings = asked.model_copy(update={"regression": asked.regression.model_copy(update=targets)})
    labels = labels_of(catalog, settings)
    order = in_random_order(catalog, np.flatnonzero(labels.labelled), 0)[:_MAX_BAGS]
    affordable = int(np.searchsorted(np.cumsum(catalog.bags["size"][order]), _MAX_POINTS))
    rows = np.sort(order[: max(affordable, _MIN_BAGS)])
    sample = catalog.subset(rows), labels[rows]
    if labels.design.times is None:
        n_groups = labels.design[rows].units(len(rows)).max() + 1
        split = make_folds(run, *sample, min(folds, n_groups), None, None, 0)
    else:
        split = Backtest().folds(sample[0], folds)
    require_training_labels(split, sample[1])
    return CrossValidation(run, *sample, settings, split)


@dataclass(frozen=True, eq=False)
class FoldInfluences:
    """Collects a sample of each fold's held-out points, with their influences on its model."""

    validation: CrossValidation
    samples: dict[int, InfluenceSample] = field(default_factory=dict)

    def __call__(self, predictor: Predictor, catalog_rows: Array) -> None:
        """Take in a fold. One that is fitted again after a fault replaces its earlier sample."""
        sample = explain(predictor, ONLY_A_SAMPLE, True, catalog_rows).sample
        assert sample is not None
        self.samples[int(catalog_rows[0])] = sample

    def judge(self, found: Sequence[FoundPopulation], evaluation: Evaluation) -> list[Population]:
        """Return a model's populations, each with its stability."""
        validation, samples = self.validation, [*self.samples.values()]
        outputs = [(target.name, name) for target, name in outputs_of(validation.labels.targets)]
        ids = np.concatenate([sample.ids for sample in samples])
        labels = validation.labels[positions(ids, validation.catalog.ids)]
        units, judged = labels.design.units(len(ids)), []
        for each in found:
            population, sign = each.population, np.sign(each.population.influence)
            if (key := (population.target, population.of_class)) not in outputs:
                judged.append(population)
                continue
            output, members = outputs.index(key), [each.members(sample) for sample in samples]
            pairs = list(zip(samples, members, strict=True))
            count = sum(
                bool(
                    sign * sample.mean_influence(own, output)
                    > each.clustering.threshold(sample, output)
                )
                for sample, own in pairs
            )
            shares = np.concatenate([sample.shares_of(own) for sample, own in pairs])
            given = ~np.isnan(labels.matrix[:, output])
            follows = _rises_with(sign * shares[given], labels.matrix[given, output], units[given])
            against = evaluation.comparisons.get(population.target, {}).get("constant")
            has_skill = against is not None and against.outcome == "better"
            can_tell = len(samples) > 1 and len(np.unique(units[given])) >= _FEWEST_UNITS
            stable = (count == len(samples) and follows and has_skill) if can_tell else None
            judged.append(replace(population, folds=len(samples), folds_found=count, stable=stable))
        return judged


def explain_with_populations(
    predictor: Predictor, request: PredictRequest, folds: int | None
) -> ExplainResult:
    """Explain a request, find its populations, and test them in some `folds`, or in none if 0.

    By default only the study's own bags are tested, and a study that has too few is passed over.
    """
    run, model = predictor.run, predictor.model
    if folds is not None and (folds < 0 or folds == 1):
        raise InputError(f"--folds is {folds}. Give 2 or more, or 0 to test no population.")
    if folds and request.by:
        raise InputError(
            "--folds tests the populations that are found without --by. Give only one."
        )
    explanation = explain(predictor, request, sampled=True)
    found = find_populations(model, explanation.sample) if explanation.sample else []
    result = replace(explanation.result, populations=[each.population for each in found])
    if any(None in (each.share_high, each.share_low) for each in result.populations):
        run.warn(
            "These bags are all predicted high, or all low, so their populations say only how the "
            "model moves close to them. Explain them together with bags of the other kind."
        )
    if folds is None:
        folds = 0 if request.sources else FOLDS
    if not (found and folds):
        return result
    rows = np.arange(len(predictor.catalog))
    run = predictor.for_stored(rows).run
    try:
        validation = cross_validation_of(run, predictor.catalog, model, folds)
    except InputError as error:
        run.warn(f"The populations' stability cannot be tested. {error}")
        return result
    influences = FoldInfluences(validation)
    evaluation = validation.evaluate(visit=influences)
    return replace(result, populations=influences.judge(found, evaluation))


def _rises_with(shares: Array, labels: Array, units: Array) -> bool:
    """Test a rank correlation, counting the bags of one unit as one observation."""
    from scipy.stats import norm, rankdata  # They are slow to import.

    first, second = (rankdata(values) - (len(values) + 1) / 2 for values in (shares, labels))
    products = np.bincount(units, first * second)
    return bool(products.sum() > norm.isf(_LEVEL) * np.linalg.norm(products))
