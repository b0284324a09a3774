"""Subgroups, intervals, covariates and classes, through the commands."""

import numpy as np
import pandas as pd
import pytest

from tests.commands import distreg, refusal
from tests.examples import gaussian_bags, long_table

SLICED = "--embedding sliced --set embedding.n_directions=8"
BY_SEX = ["bag", "sex"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def people(count=60, seed=0):
    """Regions whose label is the weighted mean of x, in which women have the larger x."""
    rng = np.random.default_rng(seed)
    owner = np.repeat(np.arange(count), 40)
    woman = rng.random(len(owner)) < 0.5
    x = rng.normal(0.5, 0.1, count)[owner] + 0.1 * woman + rng.normal(0, 0.1, len(owner))
    frame = pd.DataFrame({"bag": [f"r{seed}-{i}" for i in owner], "x": x})
    frame = frame.assign(sex=np.where(woman, "f", "m"), w=rng.uniform(0.2, 3, len(owner)))
    return frame.assign(y=frame.bag.map(mean_x(frame, "bag") + rng.normal(0, 0.02, count)))


def mean_x(frame, keys):
    sums = frame.assign(x=frame.x * frame.w).groupby(keys)[["x", "w"]].sum()
    return sums.x / sums.w


def fit(frame, adding="--weight w --ignore sex", fitting=SLICED):
    frame.to_csv("bags.csv", index=False)
    distreg(f"add study bags.csv --target y {adding}")
    return distreg(f"fit study {fitting}")


def predict(frame=None, flags="", index="bag", source="study"):
    if frame is not None:
        frame.to_csv("new.csv", index=False)
    distreg(f"predict {source} {'' if frame is None else 'new.csv'} {flags} -o out.csv")
    return pd.read_csv("out.csv", index_col=index)


def test_subgroups_by_a_column_that_is_no_feature_are_anchored_to_their_bag():
    frame = people()
    fit(frame)
    groups, wholes = predict(flags="--by sex", index=BY_SEX), predict().y
    apart = predict(frame.drop(columns="y").assign(bag=frame.bag + frame.sex)).y
    labels = frame.groupby("bag").y.first()
    expected = [labels[bag] + apart[bag + sex] - wholes[bag] for bag, sex in groups.index]
    np.testing.assert_allclose(groups.y, expected, atol=1e-6)
    assert groups.anchored.all()

    regions = groups.index.get_level_values("bag")
    truth = mean_x(frame, BY_SEX)[groups.index] + (labels - mean_x(frame, "bag"))[regions].values
    assert (groups.y - truth).abs().mean() < (labels[regions].values - truth).abs().mean() / 3
    weights = frame.groupby(BY_SEX).w
    kish = weights.sum() ** 2 / weights.agg(lambda w: (w**2).sum())
    np.testing.assert_allclose(groups.effective_size, kish[groups.index])
    np.testing.assert_array_equal(groups.n_points, weights.size()[groups.index])


def test_new_bags_are_anchored_only_if_they_bring_a_label():
    fit(people())
    distreg("export study -o model.distreg")
    new = people(4, seed=1).assign(band=lambda frame: (frame.x > 0.55).astype(int))
    new.loc[new.bag == "r1-0", "y"] = np.nan
    for source in ("study", "model.distreg"):
        plain = predict(new.drop(columns="y"), "--by band", ["bag", "band"], source)
        anchored = predict(new, "--by band", ["bag", "band"], source)
        regions = plain.index.get_level_values("bag")
        errors = (new.groupby("bag").y.first() - predict(new).y).fillna(0)
        np.testing.assert_allclose(anchored.y - plain.y, errors[regions], atol=1e-6)
        assert not plain.anchored.any()
        np.testing.assert_array_equal(anchored.anchored, regions != "r1-0")


def test_empty_subgroups_are_left_out_and_a_whole_bag_keeps_its_label():
    frame = people()
    frame.loc[frame.bag == "r0-0", "sex"] = "m"
    frame.loc[(frame.bag == "r0-1") & (frame.sex == "f"), "w"] = 0
    fit(frame, "--weight w", "")
    groups = predict(flags="--by sex", index=BY_SEX)
    assert len(groups) == 118
    for bag in ("r0-0", "r0-1"):
        assert groups.y[bag].to_dict() == pytest.approx({"m": frame.y[frame.bag == bag].iloc[0]})


def test_a_subgroup_is_not_taken_for_a_small_bag():
    rng = np.random.default_rng(0)
    sizes = 2 * rng.integers(5, 100, 40)
    frame = pd.DataFrame({"bag": np.repeat(range(40), sizes), "y": np.repeat(np.log(sizes), sizes)})
    frame = frame.assign(x=rng.normal(size=len(frame)), sex=np.resize(["f", "m"], len(frame)))
    assert "size" in fit(frame, "--ignore sex", "")["settings"]["views"]
    groups = predict(flags="--by sex", index=BY_SEX)
    assert np.abs(groups.y - np.repeat(np.log(sizes), 2)).mean() < np.log(2) / 5


def test_a_far_subgroup_is_flagged_and_held_to_the_range():
    fit(people(), fitting=f"{SLICED} --kernel linear --set regression.range=[0,1]")
    new = people(10, seed=1).drop(columns="y")
    far = (new.bag == "r1-0") & (new.sex == "f")
    groups = predict(new.assign(x=new.x + 3 * far), "--by sex", BY_SEX)
    assert groups.loc[("r1-0", "f"), ["y", "extrapolation"]].tolist() == [1, True]
    assert groups.y.between(0, 1).all()
    assert groups.extrapolation.mean() < 0.3


def test_subgroups_are_refused_intervals_and_unknown_columns():
    fit(people(20))
    assert "no intervals" in refusal("predict study --by sex --interval 0.9 -o out.csv")
    assert "Did you mean 'sex'" in refusal("predict study --by sexes -o out.csv")
    assert "'sexes'" in refusal("predict study bags.csv --by sexes -o out.csv")


def test_intervals_cover_new_bags_and_are_wider_for_small_ones():
    def bags(count, seed):
        rng = np.random.default_rng(seed)
        y, sizes = rng.normal(size=count), np.geomspace(2, 100, count).astype(int)
        frame = pd.DataFrame({"bag": np.repeat(range(count), sizes), "y": np.repeat(y, sizes)})
        return frame.assign(x=frame.y + rng.normal(size=len(frame))), y

    fit(bags(400, 0)[0], "")
    new, y = bags(1500, 1)
    table = predict(new.drop(columns="y"), "--interval 0.9")
    inside, widths = (table.y_lower <= y) & (y <= table.y_upper), table.y_upper - table.y_lower
    assert 0.86 < inside.mean() < 0.94
    assert inside[:500].mean() > 0.84
    assert widths[:500].mean() > 2 * widths[-500:].mean()
    assert table.unusual.mean() < 0.05
    assert predict(new[new.bag == 900].assign(x=lambda frame: frame.x + 20)).unusual.all()
    assert "needs 999 labelled bags" in refusal("predict study --interval 0.999 -o out.csv")


@pytest.mark.parametrize("from_table", [False, True])
def test_covariates_count_at_fit_and_at_predict(from_table):
    def cohort(count, seed):
        bags, y = gaussian_bags(count, seed)
        rng = np.random.default_rng(seed + 10)
        age, site = rng.uniform(20, 80, count), rng.choice(["north", "south"], count)
        about = pd.DataFrame({"bag": bags.ids, "age": age, "site": site})
        about.to_csv("about.csv", index=False)
        points = long_table(bags)
        return points if from_table else points.merge(about), y + age / 10 + 3 * (site == "north")

    table = "--targets about.csv" * from_table
    points, y = cohort(120, 0)
    points.to_csv("bags.csv", index=False)
    pd.read_csv("about.csv").assign(y=y).to_csv("labels.csv", index=False)
    labels = "labels.csv" if from_table else "y.csv"
    pd.read_csv("labels.csv")[["bag", "y"]].to_csv("y.csv", index=False)
    distreg(f"add study bags.csv --targets {labels} --covariate age --covariate site")
    assert "covariates" in distreg(f"fit study {SLICED}")["settings"]["views"]

    new, y = cohort(60, 1)
    assert np.std(predict(new, table).y - y) < 0.25 * y.std()
    new[["bag", "x1", "x2"]].assign(bag="new" + new.bag).to_csv("bare.csv", index=False)
    assert "age" in refusal("predict study bare.csv -o out.csv")


def test_words_are_classes_with_calibrated_probabilities():
    def labelled(count, seed):
        bags, y = gaussian_bags(count, seed)
        return bags, np.array(["low", "middle", "high"])[np.digitize(y, [0.8, 1.6])]

    bags, y = labelled(200, 0)
    assert fit(long_table(bags, y=y), "")["settings"]["task"] == "classify"
    bags, y = labelled(600, 1)
    table = predict(long_table(bags))
    chances = table[["y_p_high", "y_p_low", "y_p_middle"]]
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    assert (chances.idxmax(axis=1) == "y_p_" + table.y).all()
    assert (table.y == y).mean() > 0.65
    assert chances.max(axis=1).mean() == pytest.approx((table.y == y).mean(), abs=0.07)
    assert "probabilities, not intervals" in refusal("predict study --interval 0.9 -o out.csv")
