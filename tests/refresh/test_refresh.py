import os

import numpy as np
import pandas as pd
import pytest

from distreg_dask import DistregWarning, InputError, Study
from distreg_dask.config import Config
from tests.services import deliver, long_table, write_config

pytestmark = pytest.mark.filterwarnings("ignore::distreg_dask.errors.DistregWarning")
TO_SCORE = {"files": "new/*.csv", "output": "out.csv"}


@pytest.fixture
def refresh(tmp_path):
    def run(**sections):
        config = Config.load(write_config(tmp_path, **sections))
        with Study(config.study, workers=0) as study:
            return study.refresh(config)

    return run


@pytest.fixture
def study(tmp_path, refresh):
    """A study with model 1, fitted on the 40 bags of ``inbox/a.csv``."""
    deliver(tmp_path, "inbox/a.csv", long_table(0, 40))
    refresh()
    return Study(tmp_path / "study", workers=0)


def spoil_in_secret(path):
    """Ruin a file but keep its size and time, so that only reading it can tell."""
    status = path.stat()
    path.write_bytes(b"\0" * status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def names(skipped):
    return [os.path.basename(entry["file"]) for entry in skipped]


def test_an_empty_inbox_is_a_success_that_creates_nothing(tmp_path, refresh):
    result = refresh(predict=TO_SCORE)
    assert (result.add.n_bags, result.fit, result.breaches) == (0, None, [])
    assert not (tmp_path / "study").exists()


def test_a_config_with_no_files_needs_a_study(refresh):
    with pytest.raises(InputError, match="There is no study"):
        refresh(data={"files": None})


def test_a_run_costs_what_is_new(tmp_path, study, refresh):
    spoil_in_secret(tmp_path / "inbox/a.csv")
    idle = refresh()
    assert (idle.fit.created, idle.fit.computed["bags_embedded"], idle.review) == (False, 0, None)
    assert (idle.add.version, idle.skipped_files) == (1, [])

    deliver(tmp_path, "inbox/b.csv", long_table(40, 7))
    result = refresh()
    assert (result.add.added, result.fit.model, result.fit.computed["bags_embedded"]) == (7, 2, 7)


def test_a_changed_file_replaces_its_own_rows(tmp_path, study, refresh):
    deliver(tmp_path, "inbox/b.csv", long_table(40, 3))
    refresh()
    deliver(tmp_path, "inbox/b.csv", pd.concat([long_table(40, 1), long_table(41, 1, shift=0.1)]))
    added = refresh().add
    assert (added.unchanged, added.replaced, added.removed, added.n_bags) == (1, 1, 1, 42)


def test_a_bad_file_is_reported_until_it_changes_or_goes(tmp_path, study, refresh):
    deliver(tmp_path, "inbox/good.csv", long_table(40, 3))
    for name in ("half.csv", "junk.csv"):
        (tmp_path / "inbox" / name).write_text("bag,x1,x2,y\nb50,0.1,0.2,1\nb50,0.3")
    first, second = refresh(), refresh()
    assert (first.add.added, first.fit.created, second.fit.created) == (3, True, False)
    assert names(first.skipped_files) == names(second.skipped_files) == ["half.csv", "junk.csv"]

    deliver(tmp_path, "inbox/half.csv", long_table(50, 2))
    (tmp_path / "inbox/junk.csv").unlink()
    third = refresh()
    assert (third.add.added, third.skipped_files) == (2, [])


def test_reading_no_file_at_all_is_an_error_until_the_config_is_mended(tmp_path, refresh):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 20).rename(columns={"bag": "county"}))
    for _ in range(2):
        with pytest.raises(InputError, match=r"no file under data\.files.*a\.csv.*'county'"):
            refresh(data={"bag": "country"})
    result = refresh(data={"bag": "county"})
    assert (result.add.added, result.skipped_files, result.model) == (20, [], 1)


def test_one_good_file_is_enough_for_a_first_run(tmp_path, refresh):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 20))
    (tmp_path / "inbox/empty.csv").touch()
    result = refresh()
    assert (names(result.skipped_files), result.model) == (["empty.csv"], 1)


def test_a_config_that_names_no_target_is_told_so(tmp_path, refresh):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 5))
    with pytest.warns(DistregWarning, match=r"data\.target"):
        assert refresh(data={"target": None}).model is None


def test_bags_wait_for_a_table_of_labels(tmp_path, refresh):
    table, data = long_table(0, 30), {"targets": "labels.csv"}
    labels = table.groupby("bag", as_index=False)["y"].first()
    deliver(tmp_path, "inbox/a.csv", table.drop(columns="y"))
    waiting = refresh(data=data)
    assert (waiting.add.added, waiting.fit, waiting.skipped_files) == (30, None, [])

    deliver(tmp_path, "labels.csv", labels[:20])
    assert refresh(data=data).fit.n_bags == 20
    deliver(tmp_path, "labels.csv", labels)
    result = refresh(data=data)
    assert (result.add.relabelled, result.review.n_labelled, result.fit.n_bags) == (10, 10, 30)
    assert result.fit.computed["bags_embedded"] == 0

    (tmp_path / "labels.csv").unlink()
    assert names(refresh(data=data).skipped_files) == ["labels.csv"]


def test_the_review_scores_the_previous_model_on_new_bags_only(tmp_path, study, refresh):
    new = long_table(40, 12)
    predicted = study.predict(deliver(tmp_path, "inbox/b.csv", new)).set_index("bag")["y"]
    errors = new.groupby("bag")["y"].first() - predicted
    review = refresh().review
    assert (review.model, review.n_new, review.n_labelled) == (1, 12, 12)
    assert review.scores["y"]["rmse"] == pytest.approx(np.sqrt((errors**2).mean()), rel=1e-6)
    assert 0.5 < review.distance < 2


@pytest.mark.parametrize(
    ("key", "limit", "table"),
    [
        ("max_rmse", 1.0, long_table(40, 8).assign(y=lambda table: table["y"] + 5)),
        ("min_r2", 0.0, long_table(40, 8).assign(y=lambda table: 4 - table["y"])),
        ("max_distance", 3.0, long_table(40, 8, shift=20)),
        ("max_unusual", 0.5, long_table(40, 8, shift=20)),
    ],
)
def test_a_breach_keeps_the_old_model_until_a_fit_accepts_the_bags(
    tmp_path, study, refresh, key, limit, table
):
    deliver(tmp_path, "inbox/b.csv", table)
    deliver(tmp_path, "new/n.csv", long_table(100, 3))
    for _ in range(2):
        result = refresh(checks={key: limit}, predict=TO_SCORE)
        (breach,) = result.breaches
        assert f"checks.{key}" in breach
        assert (result.fit, result.model, len(study.status().models)) == (None, 1, 1)
        assert pd.read_csv(tmp_path / "out.csv")["model"].tolist() == [1] * 3

    study.fit(Config.load(tmp_path / "config.toml").settings)
    result = refresh(checks={key: limit}, predict=TO_SCORE)
    assert (result.breaches, result.model, result.predict.model) == ([], 2, 2)


def test_too_many_skipped_files_hold_the_fit_until_they_go(tmp_path, study, refresh):
    deliver(tmp_path, "inbox/b.csv", long_table(40, 3))
    (tmp_path / "inbox/empty.csv").touch()
    checks = {"max_skipped_files": 0, "max_rmse": 10.0, "max_distance": 10.0}
    for _ in range(2):
        result = refresh(checks=checks)
        assert (len(result.breaches), result.model) == (1, 1)
    (tmp_path / "inbox/empty.csv").unlink()
    result = refresh(checks=checks)
    assert (result.breaches, result.model) == ([], 2)


def test_a_class_that_the_model_never_saw_counts_as_an_error(tmp_path, refresh):
    table = long_table(0, 30)
    deliver(tmp_path, "inbox/a.csv", table.assign(y=np.where(table["y"] > 2, "wide", "narrow")))
    refresh()
    deliver(tmp_path, "inbox/b.csv", long_table(40, 6).assign(y="other"))
    result = refresh(checks={"min_accuracy": 0.5})
    assert (result.review.scores["y"]["accuracy"], len(result.breaches)) == (0, 1)


def test_a_pinned_model_scores_and_outlives_the_others(tmp_path, study, refresh):
    study.pin(1)
    for night in range(3):
        deliver(tmp_path, f"inbox/{night}.csv", long_table(40 + night, 1))
        result = refresh(data={"keep_models": 1}, predict={"output": "out.csv"})
    assert (result.fit.model, result.model, result.review.model) == (4, 1, 1)
    assert pd.read_csv(tmp_path / "out.csv")["model"].tolist() == [1] * 43
    assert [entry["model"] for entry in study.status().models] == [1, 4]


def test_the_model_that_a_config_predicts_with_is_kept(tmp_path, study, refresh):
    for night in range(2):
        deliver(tmp_path, f"inbox/{night}.csv", long_table(40 + night, 1))
        result = refresh(data={"keep_models": 1}, predict={"output": "out.csv", "model": 1})
    assert (result.model, result.predict.model, result.predict.n_predictions) == (3, 1, 42)


def test_scoring_is_redone_only_when_something_changed(tmp_path, study, refresh):
    new = deliver(tmp_path, "new/n.csv", long_table(100, 4).drop(columns="y"))
    expected = study.predict(new)["y"]
    assert refresh(predict=TO_SCORE).predict.written
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["y"], expected)

    (tmp_path / "out.csv").unlink()
    assert refresh(predict=TO_SCORE).predict.written
    deliver(tmp_path, "inbox/b.csv", long_table(40, 2))
    assert refresh(predict=TO_SCORE).predict.written
    spoil_in_secret(new)
    idle = refresh(predict=TO_SCORE).predict
    assert (idle.written, idle.n_predictions, idle.skipped_files) == (False, 4, [])


def test_a_bad_file_to_score_is_skipped_and_a_bag_may_span_the_others(tmp_path, study, refresh):
    table = long_table(100, 4)
    deliver(tmp_path, "new/even.csv", table[::2])
    deliver(tmp_path, "new/odd.csv", table[1::2])
    deliver(tmp_path, "new/narrow.csv", long_table(200, 2).drop(columns="x2"))
    for _ in range(2):
        result = refresh(predict=TO_SCORE, checks={"max_skipped_files": 0})
        assert (names(result.skipped_files), len(result.breaches)) == (["narrow.csv"], 1)
    assert pd.read_csv(tmp_path / "out.csv")["n_points"].tolist() == [30] * 4


def test_unlabelled_bags_are_scored_and_the_output_is_never_taken_in(tmp_path, study, refresh):
    deliver(tmp_path, "inbox/b.csv", long_table(40, 3).drop(columns="y"))
    for written in (True, False):
        result = refresh(predict={"unlabelled": True, "output": "inbox/out.csv"})
        assert (result.fit.created, result.predict.written) == (False, written)
        assert (result.review.n_new, result.skipped_files) == (3, [])
    table = pd.read_csv(tmp_path / "inbox/out.csv")
    assert table["bag"].tolist() == ["b40", "b41", "b42"]
    assert list(table) == list(study.predict(unlabelled=True))


def test_disk_use_levels_off_when_bags_keep_changing(tmp_path, study, refresh):
    sizes = []
    for night in range(10):
        deliver(tmp_path, "inbox/b.csv", long_table(40, 10, shift=night / 100))
        refresh(data={"keep_models": 2, "keep_removed": "0s"})
        sizes.append(study.status().disk["total"])
    assert max(sizes[7:]) < 1.25 * max(sizes[2:5])
