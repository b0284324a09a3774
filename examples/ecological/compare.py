"""Compare the predicted and the true gap in votes between people with and without a degree."""

import pandas as pd

for source in ("subgroups.csv", "truth.csv"):
    means = pd.read_csv(source).groupby("education")[["library", "stadium"]].mean()
    gaps = means.loc["degree"] - means.loc["school"]
    print(f"{source}: library {gaps.library:+.2f}, stadium {gaps.stadium:+.2f}")
