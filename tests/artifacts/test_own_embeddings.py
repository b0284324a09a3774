"""What a user's own embedding has computed is used only with the code that computed it."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from distreg_dask import (
    BagTransformer,
    DistregWarning,
    DistributionRegressor,
    InputError,
    SlicedWasserstein,
    Study,
)
from distreg_dask.artifacts import records
from distreg_dask.config import Config
from distreg_dask.core.embeddings.code_check import code_digest
from distreg_dask.runtime.cluster import connect
from tests.examples import files_of, gaussian_bags, long_table

BAGS, Y = gaussian_bags(60, sizes=(20, 40))
NEW, _ = gaussian_bags(5, seed=1)
FIXED = {"kernel": "gaussian", "length_scale": 3.0, "ridge": 1e-3}
SOURCE = '''
from dataclasses import dataclass

import numpy as np

from distreg_dask.core.embeddings import Settings

POWER = 2


def features(points):
    return np.hstack([points, points**POWER])


@dataclass
class Moments(Settings):
    name = "moments"

    def fit(self, sample, rng):
        return {"centre": sample.mean}

    def transform(self, bags, state):
        """Average the features."""
        assert self.name in {"moments", "other", "names"}
        values = features(bags.points - state["centre"])
        return np.add.reduceat(bags.shares()[:, None] * values, bags.offsets[:-1])
'''
EDITS = {
    "transform": ('bags.points - state["centre"]', 'np.abs(bags.points - state["centre"])'),
    "helper": ("np.hstack([points,", "np.hstack([np.sin(points),"),
    "constant": ("POWER = 2", "POWER = 3"),
    "width": ("points**POWER]", "points**POWER, points**3]"),
}
# This one leaves the probe's bags as they were, since those have more than 21 points.
SMALL_BAGS_EDIT = ("        return np.add", "        return (bags.sizes > 21)[:, None] * np.add")


def moments(old="", new=""):
    """The embedding, as running its edited source again defines it."""
    assert old in SOURCE
    namespace = {"__name__": "__main__"}
    exec(SOURCE.replace(old, new), namespace)
    return namespace["Moments"]()


def new_study(folder):
    study = Study(folder, workers=0)
    study.add(long_table(BAGS, y=Y), target="y")
    return study


@pytest.fixture
def study(tmp_path):
    study = new_study(tmp_path / "study")
    study.fit(moments(), **FIXED)
    return study


@pytest.mark.parametrize("retune", [False, True])
@pytest.mark.parametrize("edit", [*EDITS.values(), SMALL_BAGS_EDIT], ids=[*EDITS, "small bags"])
def test_after_an_edit_a_fit_is_that_of_a_new_study(study, tmp_path, edit, retune):
    before = study.predict()["y"]
    result = study.fit(moments(*edit), retune=retune, **FIXED)
    assert (result.model, result.computed["bags_embedded"]) == (2, 60)
    fresh = new_study(tmp_path / "fresh")
    fresh.fit(moments(*edit), **FIXED)
    np.testing.assert_allclose(study.predict()["y"], fresh.predict()["y"], atol=1e-7)
    assert np.abs(study.predict()["y"] - before).max() > 1e-3
    assert study.gc().kept_models == [1, 2]
    assert study.verify().ok


@pytest.mark.parametrize("edit", [("", ""), ("Average the", "Return the mean of the")])
def test_the_same_code_computes_nothing_again(study, edit):
    result = study.fit(moments(*edit), **FIXED)
    assert (result.created, result.computed["bags_embedded"]) == (False, 0)


def test_the_digest_is_the_same_in_every_process():
    check = "from distreg_dask.core.embeddings.code_check import code_digest"
    script = f"{SOURCE}\n{check}\nprint(code_digest(Moments))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout.strip() == code_digest(type(moments()))


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_model_refuses_edited_code_until_it_is_restored(study, tmp_path, edit):
    before = study.predict(NEW)["y"]
    study.export(tmp_path / "model.zip")
    study.fit(moments(*edit), **FIXED)
    with pytest.raises(InputError, match=r"'moments' does not give the values.*Fit again"):
        study.predict(NEW, model=1)
    with pytest.raises(InputError, match=r"model\.zip: The embedding 'moments' does not give"):
        DistributionRegressor.load(tmp_path / "model.zip")
    assert study.fit(moments(), **FIXED).computed["bags_embedded"] == 0
    np.testing.assert_array_equal(study.predict(NEW, model=1)["y"], before)


def test_an_edit_that_the_probe_cannot_see_gives_a_warning(study):
    study.fit(moments(*SMALL_BAGS_EDIT), **FIXED)
    with pytest.warns(DistregWarning, match="'moments' has been edited since"):
        study.predict(NEW, model=1)


def test_a_scheduled_run_does_not_take_an_edited_model_for_up_to_date(study):
    def refresh(embedding):
        sections = {"data": {"study": study.location}, "regression": FIXED}
        return study.refresh(Config.load(None, sections | {"embedding": {"name": embedding}})).fit

    assert not refresh(moments()).created
    assert refresh(moments(*EDITS["constant"])).computed["bags_embedded"] == 60


def test_a_worker_with_other_code_is_refused(tmp_path, monkeypatch):
    (tmp_path / "own_moments.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    import own_moments

    with connect(1, None, None) as client:
        monkeypatch.setattr(own_moments, "POWER", 3)
        location = new_study(tmp_path / "study").location
        with pytest.raises(InputError, match="every worker must run the same code"):
            Study(location, client=client).fit(own_moments.Moments(), **FIXED)


@pytest.mark.parametrize(
    "edit",
    [
        ("        values =", "        assert bags.sizes.max() < 50\n        values ="),
        ("return np.add", "return np.random.default_rng().normal(0, 0.01) + np.add"),
    ],
    ids=["refuses the probe", "random"],
)
def test_an_embedding_that_cannot_be_probed_still_works(tmp_path, edit):
    DistributionRegressor(moments(*edit), **FIXED).fit(BAGS, Y).save(tmp_path / "model.zip")
    assert DistributionRegressor.load(tmp_path / "model.zip").score(BAGS, Y) > 0.8


class TestSubclass:
    @dataclass(eq=False)
    class Doubled(SlicedWasserstein):
        def transform(self, bags, state):
            return 2 * super().transform(bags, state)

    class Named(Doubled):
        name = "doubled"

    def test_it_is_refused_until_it_has_a_name_of_its_own(self, study):
        class Cubes(type(moments())):
            pass

        before = files_of(study)
        for embedding, parent in ((self.Doubled(), "SlicedWasserstein"), (Cubes(), "Moments")):
            for attempt in (study.fit, lambda embedding: BagTransformer(embedding).fit(BAGS)):
                with pytest.raises(InputError, match=rf"belongs to {parent}.*name of its own"):
                    attempt(embedding)
        assert files_of(study) == before

    def test_with_a_name_it_loads_as_itself_and_leaves_its_parent_alone(self, tmp_path):
        models = {
            kind: DistributionRegressor(kind(8, 8), **FIXED).fit(BAGS, Y)
            for kind in (SlicedWasserstein, self.Named)
        }
        for kind, model in models.items():
            model.save(tmp_path / "model.zip")
            loaded = DistributionRegressor.load(tmp_path / "model.zip")
            assert type(loaded.embedding) is kind
            np.testing.assert_allclose(loaded.predict(NEW), model.predict(NEW), atol=1e-12)


def test_an_own_embedding_may_keep_a_name_that_a_later_built_in_one_has(tmp_path, monkeypatch):
    class Marginal(type(moments())):
        name = "marginal"

        def transform(self, bags, state):
            return np.maximum.reduceat(bags.points, bags.offsets[:-1])

    monkeypatch.setattr(records, "_given_classes", {})
    expected = {}
    for name, embedding in (("own", Marginal()), ("ours", "marginal")):
        model = DistributionRegressor(embedding, **FIXED).fit(BAGS, Y)
        model.save(tmp_path / f"{name}.zip")
        expected[name] = model.predict(NEW)
    assert not np.allclose(expected["own"], expected["ours"])
    for name, predictions in expected.items():
        loaded = DistributionRegressor.load(tmp_path / f"{name}.zip")
        np.testing.assert_allclose(loaded.predict(NEW), predictions)

    records._given_classes.clear()  # As in a new process, to which the user's class is unknown.
    with pytest.raises(InputError, match=r"no embedding named 'marginal' here\. Install the"):
        DistributionRegressor.load(tmp_path / "own.zip")
