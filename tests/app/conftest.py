import pytest

from tests.support.sites import Site


@pytest.fixture(params=["memory", "sqlite"])
def site(request, tmp_path):
    return Site(request.param, tmp_path)
