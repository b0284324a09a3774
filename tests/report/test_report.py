import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

from distreg_dask import Bags, Study
from distreg_dask.artifacts import catalogs, models
from distreg_dask.pipeline.run import Run
from distreg_dask.report import headline_plots
from distreg_dask.report.projection import project_bags
from distreg_dask.runtime.executor import ThreadExecutor
from distreg_storage import ZarrStore
from tests.commands import distreg, refusal
from tests.examples import gaussian_bags, long_table

SCRIPT = "<script>alert(1)</script>"
CLASS = "<img src=x>$\\frac$"
COLUMN = '"><i id="markup">' + "long" * 20
QUICK = {"n_directions": 4, "kernel": "laplace", "length_scale": 2.0, "ridge": 1e-3}
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
# The report runs no script, so a page around it shows it at two widths and does the measuring.
FRAMES = """<!doctype html><meta charset="utf-8">
<iframe width="340" srcdoc="{page}"></iframe><iframe width="1200" srcdoc="{page}"></iframe>
<script>onload = () => {{
  const seen = [...document.querySelectorAll("iframe")].map(({{contentDocument: page}}) => ({{
    text: page.body.innerText,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    images: [...page.images].map(image => image.naturalWidth),
    foreign: page.querySelectorAll("script, link, #markup, [src]:not([src^='data:'])").length,
    columns: getComputedStyle(page.querySelector(".pair")).gridTemplateColumns.split(" ").length,
  }}));
  document.body.textContent = JSON.stringify(seen);
}}</script>"""


def text_of(path):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", path.read_text())).split())


def opened(study):
    store = ZarrStore.at(study.location)
    return Run(store, ThreadExecutor()), catalogs.load(store), models.load(store)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A number and a class, with markup for names. The bag named `SCRIPT` has a wild label."""
    bags, y = gaussian_bags(40)
    kind = np.where(y > np.median(y), CLASS, "plain")
    y[0] += 5
    frame = long_table(bags, y=y, kind=kind).replace({"b0": SCRIPT}).rename(columns={"x2": COLUMN})
    with Study(tmp_path_factory.mktemp("report") / "study") as study:
        study.add(frame, target=["y", "kind"])
        study.fit("sliced", **QUICK)
        yield study


@pytest.fixture(scope="module")
def page(study, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    distreg(f"report {study.location} -o {path}")
    return path


def test_in_a_browser_names_are_text_pictures_load_and_nothing_overflows(page, tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if browser is None and not os.environ.get("CI"):
        pytest.skip("there is no chromium on PATH")
    assert browser, "CI must install chromium"
    (tmp_path / "frames.html").write_text(FRAMES.format(page=html.escape(page.read_text())))
    command = [browser, *FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command.append((tmp_path / "frames.html").as_uri())
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=180).stdout
    narrow, wide = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))

    assert (narrow["columns"], wide["columns"]) == (1, 2)
    for seen in (narrow, wide):
        assert all(name in seen["text"] for name in (SCRIPT, CLASS, COLUMN))
        assert (seen["foreign"], seen["overflow"]) == (0, 0)
        assert len(seen["images"]) == 6
        assert min(seen["images"]) > 0


def test_the_page_has_every_section_and_the_numbers_of_evaluate(study, page):
    text, result = text_of(page), study.evaluate("sliced", **QUICK)
    headings = (
        "Predicted against actual|Confusion matrix|Against the baselines|Columns that it relies on|"
        "More bags, or more points?|Map|Data|Time per stage|Solver convergence|Model history"
    )
    assert all(heading in text for heading in headings.split("|"))
    assert all(verdict in text for verdict in result.verdicts.values())
    assert f"bag means {result.scores['kind']['bag_mean']['accuracy']:.3f} ±" in text
    assert f"The worst bags bag points actual predicted {SCRIPT}" in text
    assert "all 40 labelled bags" in text
    assert [entry["model"] for entry in study.status().models] == [1]


def test_headline_plots(study):
    run, _, model = opened(study)
    pictures = headline_plots(run, model)
    titles = ["Predicted against actual: y", "Confusion matrix: kind", "Solver convergence"]
    assert list(pictures) == titles
    assert all(picture.startswith(b"\x89PNG") for picture in pictures.values())
    assert not run.embedded


def test_the_map_is_the_plane_of_the_first_two_principal_components(study):
    catalog_rows = np.arange(40)[::-1]
    coordinates, explained = project_bags(*opened(study), catalog_rows)
    vectors = study.embeddings().compute()[catalog_rows]
    left, singular, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    np.testing.assert_allclose(pdist(coordinates), pdist(left[:, :2] * singular[:2]), atol=1e-6)
    assert explained == pytest.approx(np.sum(singular[:2] ** 2) / np.sum(singular**2))


def test_a_large_study_is_sampled_and_the_page_says_so(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"bag": range(2500), "x": rng.normal(size=2500)})
    with Study(tmp_path / "study") as study:
        study.add(frame.assign(y=frame.x + rng.normal(size=2500)), target="y")
        study.fit("sliced", **QUICK)
        study.report(tmp_path / "report.html")
    assert "a sample of 1,000 of the 2,500 labelled bags" in text_of(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 1_000_000


@pytest.mark.parametrize(("left", "words"), [(12, "all 12"), (2, "no cross-val"), (0, "no bags")])
def test_a_report_is_written_after_the_model_s_bags_are_removed(tmp_path, left, words):
    bags, y = gaussian_bags(14)
    with Study(tmp_path / "study") as study:
        study.add(long_table(bags, y=y), target="y")
        study.fit("sliced", **QUICK)
        study.remove(bags.ids[left:])
        study.report(tmp_path / "report.html")
    text = text_of(tmp_path / "report.html")
    assert "The data have changed" in text
    assert words in text


def test_equal_bags_with_equal_labels(tmp_path):
    bags = Bags.from_arrays([np.ones((3, 1))] * 6)
    with Study(tmp_path / "study") as study:
        study.add(long_table(bags, y=np.full(6, 0.1)), target="y")
        study.fit()
        study.report(tmp_path / "report.html")
    assert "No signal for y" in text_of(tmp_path / "report.html")


def test_a_report_needs_a_model_and_a_file_name(study, tmp_path):
    command = f"report {study.location} -o {tmp_path}"
    assert "no model 7" in refusal(f"{command}/report.html --model 7")
    assert "it is a folder" in refusal(command)
    assert not list(tmp_path.iterdir())
