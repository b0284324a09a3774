"""Simulate an instrument: ``python deliver.py FOLDER DAY BAGS`` writes one day's bags."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

POINTS = 50

folder, day, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
random = np.random.default_rng(day)
spread = random.uniform(1, 4, count).repeat(POINTS)  # The label, which no bag's mean reveals.
table = pd.DataFrame(random.normal(size=(len(spread), 2)) * spread[:, None], columns=["x1", "x2"])
table["bag"] = np.repeat([f"day{day}-{index}" for index in range(count)], POINTS)
table["y"] = spread

# A run ignores hidden files, so it never reads this one while it is half written.
folder.mkdir(parents=True, exist_ok=True)
partial = folder / f".day{day}.parquet"
table.to_parquet(partial)
partial.rename(folder / f"day{day}.parquet")
