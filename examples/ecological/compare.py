"""Compare the predicted and the true votes of people with and without a degree, and draw them."""

import pandas as pd
from matplotlib.figure import Figure

VOTES = ["library", "stadium"]
tables = {
    name: pd.read_csv(f"{name}.csv", index_col=["district", "education"])[VOTES]
    for name in ("subgroups", "additive", "truth")
}
for name, table in tables.items():
    means = table.groupby("education").mean()
    gaps = means.loc["degree"] - means.loc["school"]
    print(f"{name}.csv: library {gaps.library:+.2f}, stadium {gaps.stadium:+.2f}")

figure = Figure(figsize=(8, 3.8), dpi=100, layout="constrained")
both = tables["additive"].join(tables["truth"].add_suffix("_true"))
for axes, vote in zip(figure.subplots(1, 2, sharex=True, sharey=True), VOTES, strict=True):
    axes.axline((0.5, 0.5), slope=1, color="grey", linewidth=0.8)
    for education, rows in both.groupby("education"):
        axes.scatter(rows[f"{vote}_true"], rows[vote], 12, label=education)
    axes.set(title=f"The {vote}", xlabel="True share of the vote", ylabel="Additive prediction")
    axes.label_outer()
figure.axes[0].legend(frameon=False)
figure.savefig("subgroups.png", metadata={"Software": None})
