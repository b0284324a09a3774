"""Compare the demo's predictions with the labels of bags that never entered the study."""

import pandas as pd

truth = pd.read_parquet("held-out.parquet").groupby("bag")["y"].first()
predicted = pd.read_csv("predictions.csv", dtype={"bag": str}, index_col="bag").loc[truth.index]

r2 = 1 - ((predicted["y"] - truth) ** 2).mean() / truth.var(ddof=0)
covered = truth.between(predicted["y_lower"], predicted["y_upper"]).mean()
print(f"Held-out score on {len(truth)} new bags: R² {r2:.3f}; 90% intervals cover {covered:.0%}.")
