"""Write the study and the model file of the current format, which every later version must open.

    python -m tests.compatibility.generate

Run it when the format's number rises. The archive of a released format is never written again.
"""

import json
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from distreg_dask import Study
from distreg_storage.root import FORMAT_VERSION

SETTINGS = {
    "n_directions": 3,
    "n_quantiles": 4,
    "kernel": "gaussian",
    "length_scale": 2.0,
    "ridge": 0.01,
    "block_size": 8,
}


def draw(numbers, seed):
    """Ragged, weighted bags with a categorical column, a covariate and a target."""
    rng = np.random.default_rng(seed)
    owners = np.repeat(numbers, rng.integers(3, 9, len(numbers)))
    u, v = rng.normal(np.sin(owners), 0.5, (2, len(owners)))
    return pd.DataFrame(
        {
            "bag": [f"{owner:03d}" for owner in owners],
            "u": u,
            "v": v,
            "colour": rng.choice(["red", "grün"], len(owners)),
            "w": rng.uniform(0.5, 2, len(owners)),
            "age": 20.0 + owners % 5,
            "y": np.sin(owners) + 0.1 * (owners % 5),
        }
    )


def generate(folder):
    """Write ``study``, ``model.zip`` and ``expected.json``. Only model 1 has the removed bag."""
    study, rows, new = Study(folder / "study", 0), draw(range(20), 0), draw(range(50, 54), 1)
    study.add(rows, weight="w", target="y", covariate="age")
    study.fit("sliced", **SETTINGS)
    study.remove("003")
    study.fit("sliced", **SETTINGS)
    study.gc()
    study.export(folder / "model.zip")
    expected = {
        "settings": SETTINGS,
        "rows": rows[rows["bag"] != "003"].to_dict("list"),
        "new": new.to_dict("list"),
        "own": study.predict().to_dict("list"),
        "models": {n: study.predict(new, model=n, interval=0.8).to_dict("list") for n in (1, 2)},
    }
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    target = Path(__file__).with_name(f"format-{FORMAT_VERSION}.zip")
    with tempfile.TemporaryDirectory() as top, zipfile.ZipFile(target, "w") as archive:
        generate(Path(top))
        for path in sorted(path for path in Path(top).rglob("*") if path.is_file()):
            member = zipfile.ZipInfo(path.relative_to(top).as_posix())
            archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED)
    print(f"Wrote {target.name}: {target.stat().st_size:,} bytes.")
