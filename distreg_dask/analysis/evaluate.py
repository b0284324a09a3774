"""Cross-validation of a whole fit: every choice that looks at labels is made inside the fold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from distreg_dask.analysis.baselines import baselines
from distreg_dask.analysis.importance import Importance, Rises, measure, summarise
from distreg_dask.analysis.splits import Split, make_split
from distreg_dask.analysis.verdict import Comparison, comparisons, losses, verdict
from distreg_dask.artifacts import catalogs
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.choices import Space, Tuning
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Encoder
from distreg_dask.core.labels import Labels, spans
from distreg_dask.core.metrics.calibration import Intervals
from distreg_dask.core.metrics.outcomes import Outcomes, grades
from distreg_dask.core.sinkhorn.failures import with_optional_sinkhorn
from distreg_dask.core.table import Table
from distreg_dask.output import PathOrUrl, is_parquet, write_tables
from distreg_dask.pipeline.embed.bags import embed
from distreg_dask.pipeline.embed.encoders import fit_encoder, search_sample
from distreg_dask.pipeline.fit.driver import labels_of
from distreg_dask.pipeline.fit.regression import train
from distreg_dask.pipeline.fit.search import Search
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.recovery import with_recovery
from distreg_dask.pipeline.run import Run
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_dask.settings import Settings
from distreg_storage import Store

LEVEL = 0.9


@dataclass(frozen=True)
class Evaluation:
    """How well a fit predicts bags that it has not seen. Each dictionary is by target.

    Attributes
    ----------
    n_bags : the bags that were held out and scored
    design : how the folds were made
    scores : for the ``model`` and each baseline, pooled over the folds
    comparisons : the model against each baseline
    verdicts : what the comparisons mean, in a sentence
    importance : what the model relies on, if that was asked for
    folds : each fold's size, and what was chosen in it
    computed : ``bags_embedded`` by this call
    """

    n_bags: int
    design: str
    scores: dict[str, dict[str, dict[str, Any]]]
    comparisons: dict[str, dict[str, Comparison]]
    verdicts: dict[str, str]
    importance: dict[str, list[Importance]]
    folds: list[dict[str, Any]]
    computed: dict[str, int]


@dataclass(frozen=True, eq=False)
class _Fold:
    """One fold's model, and its raw `scores` for the held-out bags at `catalog_rows`."""

    catalog_rows: Array
    scores: Array
    outcomes: Outcomes
    choices: dict[str, Any]
    rises: Rises | None


def evaluate(
    run: Run,
    settings: Settings,
    folds: int = 5,
    group: str | None = None,
    split: str | None = None,
    seed: int = 0,
    importance: bool = False,
    output: PathOrUrl | None = None,
) -> Evaluation:
    """See `Study.evaluate`. Embeddings are stored; no choice is frozen and no model is kept."""
    if output is not None:
        is_parquet(output)
    catalog = catalogs.load(run.store)
    labels = labels_of(catalog, settings)
    catalog, labels = catalog.subset(labels.labelled), labels[labels.labelled]
    chosen = make_split(run, catalog, labels, folds, group, split, seed)
    return CrossValidation(run, catalog, labels, settings, chosen, seed).judge(importance, output)


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """A split of a catalog whose bags all have `labels`."""

    run: Run
    catalog: Catalog
    labels: Labels
    settings: Settings
    split: Split
    seed: int = 0

    def judge(self, importance: bool = False, output: PathOrUrl | None = None) -> Evaluation:
        """Fit and score every fold, and write the out-of-fold predictions to any `output`."""
        return with_recovery(self.run, partial(self._judge, importance, output))

    def _judge(self, importance: bool, output: PathOrUrl | None) -> Evaluation:
        run, catalog, split = self.run, self.catalog, self.split
        everyone = np.arange(len(catalog))
        encoder = run.stage(
            "survey", partial(fit_encoder, run, catalog, everyone, self.settings.embedding)
        )
        folds = [
            self._fit(test, space, tuning, importance)
            for test, (space, tuning) in zip(split.tests, self._choices(encoder), strict=True)
        ]
        predicted = {"model": np.full(self.labels.matrix.shape, np.nan)}
        for fold in folds:
            predicted["model"][fold.catalog_rows] = fold.outcomes.calibrated(fold.scores)
        predicted |= baselines(run, catalog, self.labels, encoder, split)
        table = self._table(folds)
        if output is not None:
            write_tables([table], output)
        return self._evaluation(folds, predicted, table)

    def _choices(self, encoder: Encoder) -> list[tuple[Space, Tuning]]:
        """A search is one bounded task that keeps one core busy, so the folds' run side by side."""
        run, catalog, tests = self.run, self.catalog, self.split.tests
        state = self.settings.embedding.random_state
        samples = [search_sample(catalog, np.flatnonzero(~test), state) for test in tests]
        needed = np.unique(np.concatenate(samples))
        embedding = partial(embed, run, catalog, catalog_rows=needed)
        encoder, _ = run.stage(
            "embed", partial(with_optional_sinkhorn, run.note, embedding, encoder)
        )
        work = partial(_choose, run.store, catalog, self.labels, self.settings, encoder)
        return run.stage("search", lambda: list(run.map("Choosing", work, tests, [1] * len(tests))))

    def _fit(self, test: Array, space: Space, tuning: Tuning, importance: bool) -> _Fold:
        run, catalog, catalog_rows = self.run, self.catalog, np.flatnonzero(test)
        everyone = np.arange(len(catalog))
        embedding_index = run.stage("embed", partial(embed, run, catalog, space.encoder, everyone))
        training = catalog.subset(~test), self.labels[~test]
        trained = train(run, *training, self.settings, space, tuning, scratch=True)

        blocks, rises = embedding_index.blocks(catalog.bag_keys[catalog_rows]), None
        with Predictor(run, trained.model, catalog).scorer() as scorer:
            rows = Table.stack(list(run.map("Predicting", scorer.block, blocks, map(len, blocks))))
            if importance:
                share = len(catalog_rows) / np.sum(self.split.fold >= 0)
                rises = measure(run, catalog, self.labels, scorer, catalog_rows, share, self.seed)
        choices = {
            "n_bags": len(catalog_rows),
            "views": space.weights(),
            "kernel": trained.tuning.kernel,
            "length_scale": trained.tuning.length_scale,
            "ridge": trained.tuning.ridge,
        }
        return _Fold(catalog_rows, rows["scores"], trained.model.outcomes, choices, rises)

    def _table(self, folds: list[_Fold]) -> Table:
        """The out-of-fold predictions beside the labels, in the study's order."""
        catalog, split = self.catalog, self.split
        level = LEVEL if all(has_intervals(fold.outcomes) for fold in folds) else None
        sizes = catalog.bags["effective"]
        parts = [
            fold.outcomes.columns(fold.scores, sizes[fold.catalog_rows], level) for fold in folds
        ]
        catalog_rows = np.concatenate([fold.catalog_rows for fold in folds])
        table = Table({catalog.roles.bag: catalog.ids[catalog_rows]} | Table.stack(parts))

        ours = Table()
        for target, columns in spans(self.labels.targets):
            actual = self.labels.matrix[catalog_rows, columns]
            names = np.array([*target.classes, ""], object)
            ours[f"{target.name}_actual"] = (
                names[np.where(np.isnan(actual[:, 0]), -1, actual.argmax(axis=1))]
                if target.classes
                else actual[:, 0]
            )
        ours["fold"] = np.array(split.names, object)[split.fold[catalog_rows]]
        ours["n_points"] = catalog.bags["size"][catalog_rows]
        table |= {f"{name}_" if name in table else name: column for name, column in ours.items()}
        return table.take(np.argsort(catalog_rows))

    def _evaluation(
        self, folds: list[_Fold], predicted: dict[str, Array], table: Table
    ) -> Evaluation:
        split, held = self.split, np.flatnonzero(self.split.fold >= 0)
        # In an order that follows content, so that the bootstrap does not depend on the files'.
        rows = in_random_order(self.catalog, held, self.seed)
        labels = self.labels[rows]
        graded = {name: grades(labels, values[rows]) for name, values in predicted.items()}
        errors = {name: losses(labels, values[rows]) for name, values in predicted.items()}
        rises = [fold.rises for fold in folds if fold.rises is not None]

        scores, compared, verdicts, importance = {}, {}, {}, {}
        for index, (target, columns) in enumerate(spans(labels.targets)):
            name, given = target.name, ~np.isnan(labels.matrix[:, columns.start])
            if not given.any():
                self.run.warn(f"No held-out bag has a value of {name!r}, so it is not scored.")
                continue
            scores[name] = {predictor: graded[predictor][name] for predictor in graded}
            if f"{name}_lower" in table and not target.classes:
                actual = self.labels.matrix[held, columns.start]
                inside = (table[f"{name}_lower"] <= actual) & (actual <= table[f"{name}_upper"])
                scores[name]["model"]["coverage"] = float(inside.sum() / given.sum())
            loss = {predictor: values[given, index] for predictor, values in errors.items()}
            units = split.units[rows[given]]
            compared[name], verdicts[name] = comparisons(loss, units), verdict(name, loss, units)
            if rises:
                entries = summarise(rises, index, float(loss["constant"].mean()))
                importance[name] = [self._named(entry) for entry in entries]
        return Evaluation(
            len(held),
            split.description,
            scores,
            compared,
            verdicts,
            importance,
            [{"fold": name, **f.choices} for name, f in zip(split.names, folds, strict=True)],
            {"bags_embedded": len(self.run.embedded)},
        )

    def _named(self, entry: Importance) -> Importance:
        """The view of a named embedding goes by that name."""
        named = self.settings.embedding.embedding
        if named is not None and (entry.kind, entry.name) == ("view", "embedding"):
            return replace(entry, name=named.name)
        return entry


def has_intervals(outcomes: Outcomes) -> bool:
    """Whether every numeric target was calibrated on enough bags for intervals at `LEVEL`."""
    counts = [len(each.scores) for each in outcomes.calibrations if isinstance(each, Intervals)]
    return all(count >= round(LEVEL / (1 - LEVEL)) for count in counts)


def _choose(
    store: Store,
    catalog: Catalog,
    labels: Labels,
    settings: Settings,
    encoder: Encoder,
    test: Array,
) -> tuple[Space, Tuning]:
    alone = Run(store, ThreadExecutor(slots=1))
    return Search(alone, catalog, labels.hiding(test), settings).choose(encoder)
