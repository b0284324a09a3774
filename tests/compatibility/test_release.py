"""What release 0.1.0 wrote still predicts, and no work that it finished is done again."""

import io
import json
import re
import socket
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from distreg_dask import Bags, DistributionClassifier, DistributionRegressor, Study
from distreg_dask.cli import execute
from distreg_dask.config import Config
from tests.compatibility.generate_release import SITE, deliver, site

HERE = Path(__file__).parent
# Other processors round float32 embeddings and tiles differently.
ROUNDING = 1e-4

pytestmark = pytest.mark.filterwarnings("ignore:Skipped memory")


def unpack(kind, top):
    with zipfile.ZipFile(HERE / "release-0.1.0.zip") as archive:
        archive.extractall(top, [n for n in archive.namelist() if n.startswith(f"{kind}/")])
    folder = top / kind
    return folder, Study(folder / "study", 0), json.loads((folder / "expected.json").read_text())


def assert_matches(table, columns, atol=ROUNDING):
    expected = pd.DataFrame(columns)
    actual = table[[name for name in table if name in expected]]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=0, atol=atol)


def assert_did_nothing(fit, model):
    assert (fit.model, fit.created) == (model, False)
    assert [fit.computed[key] for key in ("bags_embedded", "tiles", "tiles_copied")] == [0, 0, 0]


@pytest.fixture(params=["auto", "sinkhorn", "landmarks"])
def stored(request, tmp_path):
    return unpack(request.param, tmp_path)


def test_a_study_predicts_as_it_did(stored):
    folder, study, expected = stored
    assert study.verify().ok
    assert_matches(study.predict(**expected["predict"]), expected["own"])
    assert_matches(study.predict(folder / "new.csv", **expected["predict"]), expected["new"])


def test_a_model_file_predicts_as_it_did_from_the_command(stored):
    folder, _, expected = stored
    model, new, output = (str(folder / name) for name in ("model.zip", "new.csv", "out.csv"))
    flags = [f"--{key}={value}" for key, value in expected["predict"].items()]
    assert execute(["predict", model, new, "-o", output, *flags]) == 0
    assert_matches(pd.read_csv(output), expected["new"])


def test_a_model_file_predicts_as_it_did_from_an_estimator(stored):
    folder, _, expected = stored
    roles, table = expected["add"], pd.DataFrame(expected["new"])
    target = roles.pop("target")
    bags = Bags.from_frame(pd.read_csv(folder / "new.csv"), bag="bag", **roles)
    if expected["settings"]["task"] == "classify":
        model = DistributionClassifier.load(folder / "model.zip")
        assert model.predict(bags).tolist() == table[target].tolist()
        actual, columns = model.predict_proba(bags), [f"{target}_p_{c}" for c in model.classes_]
    else:
        model = DistributionRegressor.load(folder / "model.zip")
        actual = np.column_stack([model.predict(bags), *model.predict_interval(bags, 0.8)])
        columns = [target, f"{target}_lower", f"{target}_upper"]
    np.testing.assert_allclose(actual, table[columns], rtol=0, atol=ROUNDING)
    for key in ("kernel", "length_scale", "ridge"):
        assert getattr(model, f"{key}_") == expected["settings"][key]


def test_the_same_rows_and_settings_cost_nothing(stored):
    folder, study, expected = stored
    assert_did_nothing(study.fit(**expected["fit"]), 1)
    added = study.add(pd.read_csv(folder / "rows.csv"))
    assert (added.unchanged, added.version) == (expected["n_bags"], 1)
    assert_did_nothing(study.fit(**expected["fit"]), 1)


def test_another_ridge_reuses_the_embeddings_and_tiles(stored):
    _, study, expected = stored
    result = study.fit(**expected["fit"], ridge=2 * expected["settings"]["ridge"])
    assert (result.model, result.computed["bags_embedded"], result.computed["tiles"]) == (2, 0, 0)


def test_a_study_grows_for_the_cost_of_its_new_bags_and_is_collected(stored):
    folder, study, expected = stored
    new, asked = folder / "new.csv", expected["predict"]
    assert study.add(folder / "more.csv").added == 4
    result = study.fit(**expected["fit"])
    assert (result.model, result.computed["bags_embedded"]) == (2, 4)
    assert result.n_bags == expected["n_bags"] + 4
    for key in ("kernel", "length_scale", "ridge"):
        assert result.settings[key] == expected["settings"][key]
    # This model is solved anew, so it equals the release's only to the solver's tolerance.
    assert_matches(study.predict(new, **asked), expected["grown"], atol=5e-3)

    assert study.gc().kept_models == [1, 2]
    assert study.verify().ok
    assert_matches(study.predict(new, model=1, **asked), expected["new"])
    assert_did_nothing(study.fit(**expected["fit"]), 2)


def test_collecting_first_loses_nothing(stored):
    folder, study, expected = stored
    assert study.gc().kept_models == [1]
    assert study.verify().ok
    assert_matches(study.predict(folder / "new.csv", **expected["predict"]), expected["new"])
    study.add(folder / "more.csv")
    assert study.fit(**expected["fit"]).computed["bags_embedded"] == 4


@pytest.fixture
def memory():
    with site() as filesystem:
        yield filesystem


@pytest.fixture
def scheduled(memory, tmp_path):
    """The scheduled study, with its files just as its last run left them."""
    folder, study, expected = unpack("scheduled", tmp_path)
    for name, time in expected["times"].items():
        deliver(memory, name, (folder / "site" / name).read_bytes(), time)
    return folder, study, expected


def refresh(folder, study):
    result = study.refresh(Config.load(folder / "config.toml"))
    assert result.breaches == []
    assert [entry["file"].rpartition("/")[2] for entry in result.skipped_files] == ["broken.csv"]
    return result


def test_a_scheduled_study_with_nothing_new_does_nothing(scheduled):
    folder, study, expected = scheduled
    assert study.verify().ok
    result = refresh(folder, study)
    assert (result.add.added, result.add.replaced, result.add.relabelled) == (0, 0, 0)
    assert (result.add.version, result.add.n_bags) == (expected["version"], expected["n_bags"])
    assert_did_nothing(result.fit, 3)
    assert result.fit.solver["stop_reason"] is None
    assert result.review is None
    assert not result.predict.written
    assert_matches(study.predict(interval=0.8), expected["own"])


def test_a_scheduled_study_does_not_read_a_file_whose_size_and_time_it_knows(scheduled, memory):
    folder, study, expected = scheduled
    for name in ("inbox/day-1.csv", "inbox/day-2.csv", "inbox/day-3.csv"):
        deliver(memory, name, bytes(memory.size(f"{SITE}/{name}")), expected["times"][name])
    assert refresh(folder, study).add.version == expected["version"]


def test_a_scheduled_study_counts_no_touched_or_copied_file_again(scheduled, memory):
    folder, study, expected = scheduled
    for name in expected["times"]:
        deliver(memory, name, (folder / "site" / name).read_bytes())
    deliver(memory, "inbox/copy.csv", (folder / "site/inbox/day-3.csv").read_bytes())
    memory.rm(f"{SITE}/predictions.csv")
    result = refresh(folder, study)
    assert (result.add.added, result.add.replaced) == (0, 0)
    assert study.status().n_points == expected["n_points"]
    assert_did_nothing(result.fit, 3)
    written = pd.read_csv(f"{SITE}/predictions.csv")
    assert_matches(written, pd.read_csv(folder / "site/predictions.csv"))


def test_a_scheduled_study_takes_in_a_new_delivery(scheduled, memory):
    folder, study, expected = scheduled
    for name in ("inbox/day-4.csv", "labels.csv"):
        deliver(memory, name, (folder / "next" / name).read_bytes())
    result = refresh(folder, study)
    assert (result.add.added, result.add.replaced) == (4, 0)
    arrived = len(pd.read_csv(folder / "next/inbox/day-4.csv"))
    assert study.status().n_points == expected["n_points"] + arrived
    assert (result.review.model, result.review.n_new, result.review.n_labelled) == (3, 4, 4)
    assert (result.model, result.fit.computed["bags_embedded"]) == (4, 4)

    written, before = (pd.read_csv(f"{top}/predictions.csv") for top in (SITE, folder / "site"))
    assert set(written["model"]) == {4}
    np.testing.assert_allclose(written["y"], before["y"], atol=0.2)
    study.gc(keep=4)
    assert study.verify().ok
    assert_matches(study.predict(model=3, interval=0.8)[: expected["n_bags"]], expected["own"])
    assert_did_nothing(refresh(folder, study).fit, 4)


def traces(file):
    """Yield what names a machine or its user in an archive, and in the archives within it."""
    signs = (
        rb"/(tmp|work|home|root|Users|var|private|opt|usr|mnt|srv)/|[A-Z]:\\+Users|file://"
        rb'|site-packages|"(host|hostname|user|username|pid)"\s*:|leases/(?!zarr\.json)'
    )
    # A short or common name could be a word of the format, or turn up among the numbers.
    if len(host := socket.gethostname()) >= 12:
        signs += b"|" + re.escape(host.encode())
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            content = archive.read(name)
            if name.endswith(".zip"):
                yield from (f"{name}: {trace}" for trace in traces(io.BytesIO(content)))
            elif match := re.search(signs, name.encode() + b"\n" + content):
                yield f"{name}: {match[0].decode()}"


@pytest.mark.parametrize("path", sorted(HERE.glob("*.zip")), ids=lambda path: path.name)
def test_no_archive_names_the_machine_that_wrote_it(path):
    assert list(traces(path)) == []


def test_a_path_is_found_in_a_nested_archive():
    inner, outer = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(inner, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("note.json", '{"file": "/home/someone/inbox/a.csv"}')
    with zipfile.ZipFile(outer, "w") as archive:
        archive.writestr("model.zip", inner.getvalue())
    assert list(traces(outer)) == ["model.zip: note.json: /home/"]
