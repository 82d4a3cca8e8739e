import os

import pytest


@pytest.fixture(autouse=True)
def _no_ambient_configuration(monkeypatch, request):
    """A developer's own keys, model and store must not reach a test."""
    if request.node.get_closest_marker("live"):
        return
    for name in tuple(os.environ):
        if name in ("QUORAL_MODEL", "QUORAL_STORE") or name.endswith(("_API_KEY", "_BASE_URL")):
            monkeypatch.delenv(name)
