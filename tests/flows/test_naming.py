import re

import pytest

from distreg_flows.naming import study_slug


@pytest.mark.parametrize(
    ("location", "start"),
    [
        ("/srv/Blood_Cells/study", "blood-cells-study-"),
        ("s3://lab/études 2026/", "lab-etudes-2026-"),
        ("/研究/細胞", ""),
        ("/srv/" + "long" * 99, "long" * 10 + "-"),
    ],
)
def test_a_slug_is_readable_and_valid_in_an_artifact_key(location, start):
    assert re.fullmatch(start + "[0-9a-f]{8}", study_slug(location))


def test_studies_in_folders_of_the_same_name_have_different_slugs():
    locations = ["/a/lab/study", "/b/lab/study", "/a/lab/Study", "s3://lab/study", "gs://lab/study"]
    assert len(set(map(study_slug, locations))) == len(locations)


def test_one_study_has_one_slug_however_it_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = ["study", "./study/", tmp_path / "study", f"file://{tmp_path}/study"]
    assert len(set(map(study_slug, paths))) == 1
    urls = ["s3://lab/study", "s3://lab/study/", "s3://key:secret@lab/study?token=secret"]
    assert len(set(map(study_slug, urls))) == 1
