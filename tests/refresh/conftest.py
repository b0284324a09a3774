import shutil

import pytest

from tests.refresh.scheduled_site import Site


@pytest.fixture(scope="session")
def site_template(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.deliver("past.csv", 0, 40)
    site.run({})
    return site


@pytest.fixture
def site(site_template, tmp_path):
    """A study whose model 1 is fitted on the 40 bags of ``past.csv``, with labels from 1 to 3."""
    shutil.copytree(site_template.folder, tmp_path, dirs_exist_ok=True)
    return Site(tmp_path)
