"""Cross-validation of a whole fit: every choice that looks at labels is made inside the fold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from distreg_dask.analysis.backtest import Backtest, errors_over_time
from distreg_dask.analysis.baselines import predict_baselines
from distreg_dask.analysis.comparison import (
    Comparison,
    bag_losses,
    compare_with_baselines,
    describe_comparisons,
)
from distreg_dask.analysis.importance import (
    Importance,
    LossIncreases,
    measure_loss_increases,
    summarise_importance,
)
from distreg_dask.analysis.splits import Folds, grouped_by, make_folds, require_training_labels
from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.choices import Space, Tuning
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Encoder
from distreg_dask.core.labels import Labels, target_columns
from distreg_dask.core.metrics.intervals import Intervals
from distreg_dask.core.metrics.outcomes import OutputCalibration, score_targets
from distreg_dask.core.sinkhorn.failures import with_optional_sinkhorn
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError
from distreg_dask.output import PathOrUrl, is_parquet, write_tables
from distreg_dask.pipeline.embed.bags import embed
from distreg_dask.pipeline.embed.encoders import fit_encoder, search_sample, with_own_components
from distreg_dask.pipeline.fit.inputs import labels_of
from distreg_dask.pipeline.fit.labelling import (
    by_period,
    warn_of_labels,
    warn_of_likely_groups,
    with_design,
)
from distreg_dask.pipeline.fit.search import Search
from distreg_dask.pipeline.fit.solvers import fit_regression
from distreg_dask.pipeline.ingest.links.checks import require_unchanged
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Result, Run
from distreg_dask.readers.events.ids import split_ids
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.settings import Settings
from distreg_storage import Store

INTERVAL_LEVEL = 0.9  # The level of the intervals whose coverage is reported.

_Visit = Callable[[Predictor, Array], None]


@dataclass(frozen=True)
class Evaluation:
    """The result of `Study.evaluate`: how well a fit predicts bags that it has not seen.

    The fields are the keys of ``distreg evaluate --json``.

    Attributes
    ----------
    n_bags : int
        The number of bags that were held out and scored.
    design : str
        How the folds were made, in words.
    scores : dict
        ``scores[target][predictor][metric]``, on the predictions of all folds together. The
        predictors are ``model`` and the baselines, such as ``constant`` and ``bag_mean``.
    comparisons : dict
        ``comparisons[target][baseline]`` is the paired `Comparison` of the model with a baseline.
    verdicts : dict
        For each target, a sentence or two that sum up the comparisons.
    importance : dict
        For each target, a list of `Importance`, largest first. It is empty unless asked for.
    folds : list of dict
        Each fold's name and size, and the views, kernel, length scale and ridge chosen in it.
    computed : dict
        ``bags_embedded`` counts the bags that this call had to embed.
    over_time : dict
        In a backtest, a list for each target with each period's ``start``, ``n_bags`` and ``error``
        by predictor. That is the RMSE or, for classes, the root of the Brier score.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import pandas as pd
    >>> from distreg_dask import Study
    >>> rng = np.random.default_rng(0)
    >>> y = np.repeat(rng.uniform(0.5, 2, 60), 50)  # Each bag's label is its standard deviation.
    >>> frame = pd.DataFrame({"bag": np.arange(3000) // 50, "x": rng.normal(0, y), "y": y})
    >>> with tempfile.TemporaryDirectory() as folder, Study(folder, workers=0) as study:
    ...     _ = study.add(frame, bag="bag", target="y")
    ...     result = study.evaluate("sliced", folds=3)
    >>> list(result.scores["y"])
    ['model', 'constant', 'bag_mean', 'boosted_trees']
    >>> result.comparisons["y"]["bag_mean"].outcome
    'better'
    """

    n_bags: int
    design: str
    scores: dict[str, dict[str, dict[str, Any]]]
    comparisons: dict[str, dict[str, Comparison]]
    verdicts: dict[str, str]
    importance: dict[str, list[Importance]]
    folds: list[dict[str, Any]]
    computed: dict[str, int]
    over_time: dict[str, list[dict[str, Any]]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _FoldResult:
    """The result of one fold: its model's raw scores, as `rows`, for the bags at `catalog_rows`."""

    catalog_rows: Array
    rows: Table
    outcomes: OutputCalibration
    choices: dict[str, Any]
    increases: LossIncreases | None


def evaluate(
    run: Run,
    settings: Settings,
    folds: int = 5,
    group: str | None = None,
    split: str | None = None,
    seed: int = 0,
    importance: bool = False,
    output: PathOrUrl | None = None,
    backtest: Backtest | None = None,
) -> Evaluation:
    """Cross-validate a fit, with the arguments of `Study.evaluate`.

    The embeddings are stored in the study. No choice of settings is frozen, and no model is kept.
    """
    if output is not None:
        is_parquet(output)
    if not 0 <= seed < 2**63:
        raise InputError(f"--seed is {seed}. Give a whole number, 0 or more.")
    if backtest and (group or split):
        raise InputError("A backtest makes its folds by time. Leave out --group and --split.")
    catalog = catalogs.load(run.store)
    require_unchanged(run, catalog)
    labels = labels_of(catalog, settings)
    warn_of_labels(run, catalog, labels, settings)
    if group is None and split is None:
        warn_of_likely_groups(run, catalog, labels)
    catalog, labels = catalog.subset(labels.labelled), labels[labels.labelled]
    is_timed = labels.design.times is not None
    if backtest or (is_timed and not (group or split)):
        chosen = (backtest or Backtest()).folds(catalog, folds)
    else:
        if is_timed:
            run.warn("These folds ignore time, so their scores may not hold for future bags.")
            labels = with_design(labels, _without_time(catalog), settings.regression.class_weight)
        labels = grouped_by(run, catalog, labels, group)
        chosen = make_folds(run, catalog, labels, folds, group, split, seed)
    require_training_labels(chosen, labels)
    return CrossValidation(run, catalog, labels, settings, chosen, seed).evaluate(
        importance, output
    )


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The cross-validation of some `settings` on a catalog whose bags are all labelled."""

    run: Run
    catalog: Catalog
    labels: Labels
    settings: Settings
    split: Folds
    seed: int = 0

    def evaluate(
        self, importance: bool = False, output: PathOrUrl | None = None, visit: _Visit | None = None
    ) -> Evaluation:
        """Fit and score every fold, and write the out-of-fold predictions to `output`, if given.

        `visit` is called with each fold's predictor, and the catalog rows of its held-out bags.
        """
        return with_recovery(self.run, partial(self._evaluate, importance, output, visit))

    def _evaluate(
        self, importance: bool, output: PathOrUrl | None, visit: _Visit | None
    ) -> Evaluation:
        run, catalog, split = self.run, self.catalog, self.split
        # One encoder serves every fold, so in a backtest it sees only what the first one may.
        rows = np.flatnonzero(split.earlier[0]) if split.earlier else np.arange(len(catalog))
        encoder = run.stage(
            "survey", partial(fit_encoder, run, catalog, rows, self.settings.embedding)
        )
        each = zip(self._known, split.test_masks, self._search_folds(encoder), strict=True)
        folds = [
            self._fit_fold(known, test, *chosen, importance, visit) for known, test, chosen in each
        ]
        predicted = {"model": np.full(self.labels.matrix.shape, np.nan)}
        for fold in folds:
            predicted["model"][fold.catalog_rows] = fold.outcomes.calibrated(fold.rows["scores"])
        predicted |= predict_baselines(run, catalog, self._known, encoder, split)
        table = self._prediction_table(folds)
        if output is not None:
            write_tables([table], output)
        return self._summarise(folds, predicted, table)

    @cached_property
    def _known(self) -> list[Labels]:
        """The labels that each fold may see. In a backtest, only those decide the design."""
        known = [self.labels.without_labels(~train) for train in self.split.train_masks]
        if not self.split.earlier:
            return known
        asked = self.settings.regression.class_weight
        return [with_design(labels, self.catalog, asked) for labels in known]

    def _search_folds(self, encoder: Encoder) -> list[tuple[Space, Tuning]]:
        """Choose the views, kernel and ridge for each fold, without its held-out labels.

        Any principal components are also fitted without its held-out bags. A search is a single
        task that keeps one core busy, so the folds' searches run in parallel.
        """
        run, catalog, state = self.run, self.catalog, self.settings.embedding.random_state

        def in_each_fold(step: Callable[[Search, Any], Result], inputs: list[Any]) -> list[Result]:
            work = partial(_search_fold, run.store, catalog, self.settings, step)
            tasks = zip(self._known, inputs, strict=True)
            return run.stage(
                "search", lambda: list(run.map("Choosing", work, tasks, [1] * len(inputs)))
            )

        encoders = []
        for rows in map(np.flatnonzero, self.split.train_masks):
            encoder = run.stage("survey", partial(with_own_components, run, catalog, rows, encoder))
            work = partial(embed, run, catalog, catalog_rows=search_sample(catalog, rows, state))
            encoder, _ = run.stage(
                "embed", partial(with_optional_sinkhorn, run.note, work, encoder)
            )
            encoders.append(encoder)
        drafts = in_each_fold(Search.weigh_views, encoders)
        for draft in drafts:
            run.stage("embed", partial(embed, run, catalog, draft.encoder, np.sort(draft.pool)))
        return in_each_fold(Search.finish, drafts)

    def _fit_fold(
        self,
        known: Labels,
        test: Array,
        space: Space,
        tuning: Tuning,
        importance: bool,
        visit: _Visit | None,
    ) -> _FoldResult:
        """Train on the `known` labels, and predict the bags in the mask `test`."""
        run, catalog, catalog_rows = self.run, self.catalog, np.flatnonzero(test)
        needed = np.flatnonzero(test | (train := known.labelled))
        embedding_index = run.stage("embed", partial(embed, run, catalog, space.encoder, needed))
        training = catalog.subset(train), known[train]
        trained = fit_regression(run, *training, self.settings, space, tuning, scratch=True)

        blocks, increases = embedding_index.blocks(catalog.bag_keys[catalog_rows]), None
        predictor = Predictor(run, trained.model, catalog)
        if visit is not None:
            visit(predictor, catalog_rows)
        with predictor.scorer() as scorer:
            rows = Table.stack(
                list(run.map("Predicting", scorer.score_block, blocks, map(len, blocks)))
            )
            if importance:
                share = len(catalog_rows) / np.sum(self.split.fold >= 0)
                increases = measure_loss_increases(
                    run, catalog, self.labels, scorer, catalog_rows, share, self.seed
                )
        choices = {"n_bags": len(catalog_rows), "views": space.weights(), **trained.hyperparameters}
        rows["effective"] = catalog.bags["effective"][catalog_rows]
        return _FoldResult(catalog_rows, rows, trained.model.outcomes, choices, increases)

    def _prediction_table(self, folds: list[_FoldResult]) -> Table:
        """Return the out-of-fold predictions beside the labels, in the catalog's order."""
        catalog, split = self.catalog, self.split
        level = INTERVAL_LEVEL if all(has_intervals(fold.outcomes) for fold in folds) else None
        parts = [fold.outcomes.columns(fold.rows, level) for fold in folds]
        catalog_rows = np.concatenate([fold.catalog_rows for fold in folds])
        ids, roles = catalog.ids[catalog_rows], catalog.roles
        table = Table({roles.bag: ids} | split_ids(ids, roles.id_parts) | Table.stack(parts))

        extra = Table()
        for target, columns in target_columns(self.labels.targets):
            actual = self.labels.matrix[catalog_rows, columns]
            names = np.array([*target.classes, ""], object)
            extra[f"{target.name}_actual"] = (
                names[np.where(np.isnan(actual[:, 0]), -1, actual.argmax(axis=1))]
                if target.classes
                else catalog.fields[target.name][catalog_rows]
            )
        extra["fold"] = np.array(split.names, object)[split.fold[catalog_rows]]
        extra["n_points"] = catalog.bags["size"][catalog_rows]
        table |= {f"{name}_" if name in table else name: column for name, column in extra.items()}
        return table.take(np.argsort(catalog_rows))

    def _summarise(
        self, folds: list[_FoldResult], predicted: dict[str, Array], table: Table
    ) -> Evaluation:
        """Score the (n, width) predictions of each predictor, and assemble the result."""
        split, held_out = self.split, np.flatnonzero(self.split.fold >= 0)
        # The bags are ordered by content, so the bootstrap does not depend on the input's order.
        rows = in_random_order(self.catalog, held_out, self.seed)
        labels = self.labels[rows]
        if split.earlier and not self.catalog.roles.group:  # The periods are those of the tests.
            groups = by_period(self.catalog.times[rows])
            labels = replace(labels, design=replace(labels.design, groups=groups))
        metrics = {name: score_targets(labels, values[rows]) for name, values in predicted.items()}
        errors = {name: bag_losses(labels, values[rows]) for name, values in predicted.items()}
        increases = [fold.increases for fold in folds if fold.increases is not None]

        scores, compared, verdicts, importance, over_time = {}, {}, {}, {}, {}
        for index, (target, columns) in enumerate(target_columns(labels.targets)):
            name, given = target.name, ~np.isnan(labels.matrix[:, columns.start])
            if not given.any():
                self.run.warn(f"No held-out bag has a value of {name!r}, so it is not scored.")
                continue
            scores[name] = {predictor: metrics[predictor][name] for predictor in metrics}
            if f"{name}_lower" in table and not target.classes:
                actual = self.catalog.fields[name][held_out]
                inside = (table[f"{name}_lower"] <= actual) & (actual <= table[f"{name}_upper"])
                known = ~np.isnan(actual)
                weights = self.labels.design[held_out[known]].bag_weights
                scores[name]["model"]["coverage"] = float(
                    np.average(inside[known], weights=weights)
                )
            loss = {predictor: values[given, index] for predictor, values in errors.items()}
            units = labels.design[given].units(int(given.sum()))
            compared[name], verdicts[name] = (
                compare_with_baselines(loss, units),
                describe_comparisons(name, loss, units),
            )
            if split.earlier:
                weights = labels.design.relative_weights(len(rows))[given]
                times = self.catalog.times[rows[given]]
                over_time[name] = errors_over_time(times, loss, weights)
            if increases:
                entries = summarise_importance(increases, index, float(loss["constant"].mean()))
                importance[name] = [self._with_embedding_name(entry) for entry in entries]
        return Evaluation(
            len(held_out),
            split.description,
            scores,
            compared,
            verdicts,
            importance,
            [{"fold": name, **f.choices} for name, f in zip(split.names, folds, strict=True)],
            {"bags_embedded": len(self.run.embedded)},
            over_time,
        )

    def _with_embedding_name(self, entry: Importance) -> Importance:
        """Rename the view ``embedding`` after the embedding that the user asked for."""
        named = self.settings.embedding.embedding
        if named is not None and (entry.kind, entry.name) == ("view", "embedding"):
            return replace(entry, name=named.name)
        return entry


def has_intervals(outcomes: OutputCalibration) -> bool:
    """Return whether every numeric target was calibrated on enough bags for `INTERVAL_LEVEL`."""
    counts = [len(each.scores) for each in outcomes.calibrations if isinstance(each, Intervals)]
    return all(count >= round(INTERVAL_LEVEL / (1 - INTERVAL_LEVEL)) for count in counts)


def _search_fold(
    store: Store,
    catalog: Catalog,
    settings: Settings,
    step: Callable[[Search, Any], Result],
    task: tuple[Labels, Any],
) -> Result:
    """Run a step of one fold's search inside a task, on the labels that the fold may see."""
    labels, given = task
    return step(Search(Run(store, ThreadExecutor(slots=1)), catalog, labels, settings), given)


def _without_time(catalog: Catalog) -> Catalog:
    return replace(catalog, schema=replace(catalog.roles, time=None))
