"""Write a simulated cytometry cohort: a table of cells per patient, and a table of diagnoses.

In ill patients, the same cells are bright in CD34 and in CD117. In healthy ones, different cells
are. Each marker has the same distribution in both, so no average or histogram can tell them apart.
"""

from pathlib import Path

import numpy as np
import pandas as pd

CELLS = 300


def simulate_cells(ill: bool, rng: np.random.Generator) -> pd.DataFrame:
    """Return one patient's intensities, on an instrument's linear scale, and the cells' types."""
    kind, share = rng.random(CELLS), rng.uniform(0.05, 0.25)
    bright = {
        "CD34": kind < share,
        "CD117": kind < share if ill else kind > 1 - share,
        "CD45": rng.random(CELLS) < rng.uniform(0.5, 0.9),
    }
    levels = {marker: rng.normal(3 * cell, 0.7) for marker, cell in bright.items()}
    types = np.array(["other", "CD34+", "CD117+", "blast"])[bright["CD34"] + 2 * bright["CD117"]]
    return (150 * np.sinh(pd.DataFrame(levels))).round(1).assign(type=types)


def write_cohort(folder: Path, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Write `count` patients' files, and return their diagnoses."""
    folder.mkdir(exist_ok=True)
    rows = []
    for index in range(count):
        patient, ill = f"{folder.name}-{index:02}", index % 2 == 1
        simulate_cells(ill, rng).to_csv(folder / f"{patient}.csv", index=False)
        rows.append((patient, "ill" if ill else "well", f"clinic {index // 2 % 4 + 1}"))
    return pd.DataFrame(rows, columns=["patient", "diagnosis", "clinic"])


if __name__ == "__main__":
    random = np.random.default_rng(0)
    write_cohort(Path("cohort"), 40, random).to_csv("patients.csv", index=False)
    write_cohort(Path("new"), 6, random).to_csv("truth.csv", index=False)
