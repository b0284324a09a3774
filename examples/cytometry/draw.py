"""Put the new patients' cells in an AnnData, add their influences to its obs, and draw them."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from distreg_dask import Study

files = sorted(Path("new").glob("*.csv"))
cells = pd.concat(
    [pd.read_csv(file).assign(patient=file.stem) for file in files], ignore_index=True
)
cells.index = cells.index.map("cell {}".format)
adata = anndata.AnnData(cells[["CD34", "CD117", "CD45"]], obs=cells[["patient", "type"]])

Study("study").explain(adata, bag="patient", obs=True)

influence, markers = adata.obs.diagnosis_influence_ill, np.arcsinh(adata.X / 150)
print(influence.groupby(adata.obs.type).mean().round(2).to_string())
figure, limit = (
    Figure(figsize=(8, 5), dpi=100, layout="constrained"),
    influence.abs().quantile(0.98),
)
panels = figure.subplots(2, 3, sharex=True, sharey=True)
for axes, (_, patient) in zip(panels.T.flat, pd.read_csv("truth.csv").iterrows(), strict=True):
    own = (adata.obs.patient == patient.patient).to_numpy()
    dots = axes.scatter(
        *markers[own, :2].T, 14, influence[own], cmap="coolwarm", vmin=-limit, vmax=limit
    )
    axes.set(title=f"{patient.patient}: {patient.diagnosis}", xlabel="CD34", ylabel="CD117")
    axes.label_outer()
figure.colorbar(dots, ax=panels, shrink=0.7, label="Influence on the probability of illness")
figure.savefig("influence.png", metadata={"Software": None})
