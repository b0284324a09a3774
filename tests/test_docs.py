"""The docs' own code runs, in order, in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from distreg_dask.cli import execute
from distreg_dask.config import Config
from distreg_dask.settings import ComputeSettings, EmbeddingSettings, RegressionSettings

ROOT = Path(__file__).resolve().parents[1]
PATTERNS = ("README.md", "storage/FORMAT.md", "docs/*.md", "examples/*/README.md")
PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def make(target, folder):
    """Run a target in the environment that is running the tests, on less data."""
    variables = [f"VENV={sys.prefix}", f"DEMO={folder / 'demo'}", "ARGS=tests/core/test_theory.py"]
    command = ["make", "-C", ROOT, f"--old-file={sys.prefix}/.ready", target, "JOBS=0", *variables]
    printed = run(command, BAGS="200", POINTS="100", PREFECT_HOME=str(folder / "prefect"))
    if target == "demo":
        assert float(re.search(r"200 new bags: R² (\S+);", printed)[1]) > 0.25
        assert (folder / "demo/report.html").stat().st_size > 10_000


def run(command, **environment):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT")}
    done = subprocess.run(command, env=clean | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("page", "outputs"),
    [
        ("README.md", ["demo/report.html", "predictions.csv"]),
        ("docs/tutorial.md", ["report.html", "model.zip", "predictions.parquet"]),
        ("docs/vectors.md", ["vectors.zarr/zarr.json"]),
        ("docs/python.md", ["model.zip", "study/zarr.json"]),
    ],
)
def test_a_page_runs(page, outputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path("distreg.toml").write_text(code)
        for line in code.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            if program == "make":
                make(*words, tmp_path)
            elif words[0] == "run":  # Prefect keeps its settings for the life of a process.
                run([sys.executable, "-m", "distreg_dask", *words], PREFECT_HOME=str(tmp_path))
            else:
                assert (program, execute(words)) == ("distreg", 0), line
    assert [name for name in outputs if not Path(name).exists()] == []


def test_the_reference_has_every_setting_and_a_valid_config(tmp_path):
    text = (ROOT / "docs/commands.md").read_text()
    sections = (EmbeddingSettings, RegressionSettings, ComputeSettings)
    keys = {key for section in sections for key in section.model_fields} - {"embedding"}
    assert [key for key in keys if f"`{key}`" not in text] == []
    (tmp_path / "config.toml").write_text(dict(blocks("docs/commands.md"))["toml"])
    assert Config.load(tmp_path / "config.toml").settings.compute.memory == 4e9


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading_that_exist(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        text = target.read_text() if anchor and target.exists() else ""
        headings = [re.sub(r"[^\w -]", "", title) for title in re.findall(r"^#+ (.*)", text, re.M)]
        if not target.exists() or anchor not in [
            "",
            *(h.lower().replace(" ", "-") for h in headings),
        ]:
            broken.append(link)
    assert broken == []
