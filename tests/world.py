"""An oracle for a study: its bags in a plain dictionary, and a dense solve from those alone."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

from distreg_dask import SlicedWasserstein, Study
from distreg_dask.artifacts import catalogs, models, shards
from distreg_storage import ZarrStore

DIRECTIONS = np.array([[1.0, 0.0], [0.0, 1.0], [0.6, 0.8]])
LEVELS = np.array([0.2, 0.5, 0.8])
COLUMNS = ["u", "v", "w"]
SETTINGS = {"kernel": "gaussian", "length_scale": 2.0, "ridge": 1e-2, "block_size": 8}


def names(start, stop):
    return [f"b{number:03d}" for number in range(start, stop)]


def files_in(folder):
    """Return a digest of each file under a folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): hashlib.sha1(p.read_bytes()).hexdigest() for p in files}


class World:
    """A study, with a copy of the rows (u, v and the weight w) and labels that it should hold."""

    def __init__(self, folder, seed=0):
        self.path = Path(folder, "study")
        self.study = Study(self.path, workers=0)
        self.store = ZarrStore.at(self.path)
        self.rng = np.random.default_rng(seed)
        self.rows, self.labels = {}, {}

    def draw(self, ids):
        """Draw new weighted rows for some bags, a different number for each."""
        drawn = {}
        for name in ids:
            size = self.rng.integers(3, 8)
            points = self.rng.normal(self.rng.normal(size=2), 0.5, (size, 2))
            drawn[name] = np.column_stack([points, self.rng.uniform(0.5, 2, size)])
        return drawn

    def frame(self, rows, labels=None):
        table = pd.DataFrame(np.concatenate(list(rows.values())), columns=COLUMNS)
        table.insert(0, "bag", np.repeat(list(rows), [len(block) for block in rows.values()]))
        if labels is not None:
            table["y"] = [labels.get(name, np.nan) for name in table["bag"]]
        return table

    def file(self, name, rows, labels=None):
        path = self.path.parent / name
        self.frame(rows, labels).to_parquet(path)
        return path

    def label(self, rows):
        return {name: np.sin(block[:, 0].mean()) + block[0, 1] for name, block in rows.items()}

    def add(self, ids, labelled=True, **options):
        rows = self.draw(ids)
        labels = self.label(rows) if labelled else {}
        result = self.study.add(self.frame(rows, labels), weight="w", target="y", **options)
        self.rows |= rows
        self.labels |= labels
        return result

    def gain(self, rows):
        for name, block in rows.items():
            self.rows[name] = np.concatenate([self.rows.get(name, block[:0]), block])

    def append(self, ids):
        rows = self.draw(ids)
        self.gain(rows)
        return self.study.add(self.frame(rows), append=True)

    def remove(self, ids):
        for name in ids:
            del self.rows[name]
            self.labels.pop(name, None)
        return self.study.remove(ids)

    def relabel(self, ids):
        labels = {name: self.rng.normal() for name in ids}
        self.labels |= labels
        return self.study.add(targets=pd.DataFrame({"bag": ids, "y": list(labels.values())}))

    def fit(self, **settings):
        embedding = SlicedWasserstein(directions=DIRECTIONS, levels=LEVELS)
        return self.study.fit(embedding, **SETTINGS | settings)

    def predictions(self, model=None):
        return self.study.predict(model=model).set_index("bag")["y"].sort_index()

    def solved(self, **settings):
        """Solve densely with the newest model's scaling, and return a function that predicts."""
        given = SETTINGS | settings
        scaling = models.load(self.store).space.encoder.points

        def embedded(blocks):
            return np.array([_quantiles(block, scaling.shift, scaling.scale) for block in blocks])

        def kernel(left, right):
            squared = np.square(left[:, None] - right[None]).sum(axis=2)
            return np.exp(-squared / given["length_scale"] ** 2)

        train = embedded(self.rows[name] for name in self.labels)
        y = np.array(list(self.labels.values()))
        matrix = kernel(train, train) + len(y) * given["ridge"] * np.eye(len(y))
        alpha = np.linalg.solve(matrix, y - y.mean())
        return lambda rows: pd.Series(
            kernel(embedded(rows.values()), train) @ alpha + y.mean(), list(rows)
        ).sort_index()

    def assert_predicts(self, oracle, model=None):
        actual, expected = self.predictions(model), oracle(self.rows)
        assert list(actual.index) == list(expected.index)
        np.testing.assert_allclose(actual, expected, atol=1e-6)

    def refit(self, **settings):
        """Fit, compare with the dense solve, and return (bags embedded, tiles computed)."""
        computed = self.fit(**settings).computed
        self.assert_predicts(self.solved(**settings))
        return computed["bags_embedded"], computed["tiles"]

    def assert_stored(self):
        """Check that the study holds exactly these rows and labels."""
        catalog = catalogs.load(self.store)
        assert sorted(catalog.ids) == sorted(self.rows)
        bags = shards.read(self.store, catalog, np.arange(len(catalog)))
        stored = np.split(np.column_stack([bags.points, bags.weights]), bags.offsets[1:-1])
        for name, block, label in zip(catalog.ids, stored, catalog.fields["y"], strict=True):
            np.testing.assert_array_equal(np.sort(block, 0), np.sort(self.rows[name], 0), name)
            np.testing.assert_equal(label, self.labels.get(name, np.nan), name)


def _quantiles(block, shift, scale):
    weights, values = block[:, 2] / block[:, 2].sum(), []
    for projected in DIRECTIONS @ ((block[:, :2] - shift) / scale).T:
        order = np.argsort(projected)
        values += list(projected[order][np.searchsorted(np.cumsum(weights[order]), LEVELS)])
    return np.array(values) / np.sqrt(len(values))
