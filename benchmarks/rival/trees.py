"""What a user would otherwise write. It shares no code with distreg."""

import lightgbm
import numpy as np
import pandas as pd

from distreg_dask.core.arrays import Array


def aggregates(points: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each bag, indexed by it.

    It has each numeric column's weighted mean and standard deviation, its minimum, maximum, range
    and quartiles, each category's share, and the number of points.
    """
    bags, weights = points.bag, points.get("weight", pd.Series(1.0, points.index))
    shares = weights / weights.groupby(bags).transform("sum")
    features = points.drop(columns=["bag", "weight"], errors="ignore")
    numbers = features.select_dtypes("number")
    means = pd.get_dummies(features, dtype=float).mul(shares, axis=0).groupby(bags).sum()
    squares = (numbers - means.loc[bags, numbers.columns].values) ** 2
    grouped = numbers.groupby(bags)
    lowest, highest = grouped.min(), grouped.max()
    deviations = squares.mul(shares, axis=0).groupby(bags).sum() ** 0.5
    quartiles = [grouped.quantile(level) for level in (0.25, 0.5, 0.75)]
    parts = [means, deviations, lowest, highest, highest - lowest, *quartiles, grouped.size()]
    return pd.concat(parts, axis=1)


def predict(training: Array, y: Array, test: Array) -> Array:
    """Boost until the error on a random tenth of the training bags stops falling."""
    aside = np.random.default_rng(0).permutation(len(y)) < len(y) // 10
    booster = lightgbm.train(
        {"learning_rate": 0.05, "num_leaves": 63, "feature_fraction": 0.5, "verbose": -1}
        | {"min_data_in_leaf": int(np.clip(len(y) // 100, 5, 20))},
        lightgbm.Dataset(training[~aside], y[~aside]),
        num_boost_round=5000,
        valid_sets=[lightgbm.Dataset(training[aside], y[aside])],
        callbacks=[lightgbm.early_stopping(100, verbose=False)],
    )
    return np.asarray(booster.predict(test))
