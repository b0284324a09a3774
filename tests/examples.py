"""Small bags, and textbook implementations to compare the product with."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from distreg_dask import Bags

KERNELS = {
    "gaussian": lambda r: np.exp(-(r**2)),
    "laplace": lambda r: np.exp(-r),
    "matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    "cauchy": lambda r: 1 / (1 + r**2),
}


def gaussian_bags(count, seed=0, dim=2, sizes=(5, 30), weighted=False):
    """Return bags of varied sizes, and labels that depend on their centre and spread."""
    rng = np.random.default_rng(seed)
    centres, spreads = rng.normal(size=(count, dim)), rng.uniform(0.5, 2, count)
    arrays = [
        rng.normal(centre, spread, (rng.integers(*sizes), dim))
        for centre, spread in zip(centres, spreads, strict=True)
    ]
    weights = [rng.uniform(0.2, 2, len(array)) for array in arrays] if weighted else None
    labels = np.sin(centres[:, 0]) + spreads + rng.normal(0, 0.05, count)
    return Bags.from_arrays(arrays, weights, [f"b{i}" for i in range(count)]), labels


def long_table(bags, **per_bag):
    """Return a row per point, with the columns bag, x1…, w if there are weights, and `per_bag`."""
    frame = pd.DataFrame(bags.points, columns=[f"x{j + 1}" for j in range(bags.dim)])
    frame.insert(0, "bag", np.repeat(bags.ids, bags.sizes))
    if bags.weights is not None:
        frame["w"] = bags.weights
    return frame.assign(**{name: np.repeat(v, bags.sizes) for name, v in per_bag.items()})


def event_log(days=30, shops=4, seed=0, start="2024-03-01", per_day=12):
    """Return some shops' timed sales, and a row for each shop and day with their spread as y."""
    rng = np.random.default_rng(seed)
    keys = [[f"s{shop}" for shop in range(shops)], pd.date_range(start, periods=days)]
    labels = pd.MultiIndex.from_product(keys, names=["shop", "day"]).to_frame(index=False)
    labels["y"] = rng.uniform(0.5, 3, len(labels))
    rows = labels.loc[labels.index.repeat(per_day)]
    at = rows.day + pd.to_timedelta(rng.integers(0, 86_400, len(rows)), "s")
    events = pd.DataFrame({"shop": rows.shop, "at": at, "x": rng.normal(0, rows.y).round(6)})
    return events.sort_values("at", ignore_index=True), labels


def kernel_matrix(name, length_scale, rows, columns):
    return KERNELS[name](cdist(rows, columns) / length_scale)


def dense_predictions(train, cross, labels, ridge, intercept=True):
    """Predict with kernel ridge regression, by a direct float64 solve."""
    mean = labels.mean(axis=0) if intercept else 0
    return mean + cross @ np.linalg.solve(
        train + len(train) * ridge * np.eye(len(train)), labels - mean
    )


def relative_error(predicted, expected, labels):
    """Return the root mean square difference, in standard deviations of the labels."""
    return np.sqrt(np.mean((np.asarray(predicted) - expected) ** 2)) / np.std(labels)


def files_of(study):
    root = Path(study.location)
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
