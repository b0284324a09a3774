import warnings

import pytest

from distreg_dask import DistregWarning
from tests.refresh.deliveries.inbox import Inbox


@pytest.fixture(autouse=True)
def no_warnings():
    with warnings.catch_warnings(action="ignore", category=DistregWarning):
        yield


@pytest.fixture
def inbox(tmp_path):
    return Inbox(tmp_path / "root")


@pytest.fixture
def mirror(inbox):
    inbox.set("data", sync="mirror")
    return inbox


@pytest.fixture(params=["inbox", "mirror"])
def either(request, inbox):
    inbox.set("data", sync=request.param)
    return inbox
