import pytest

from tests.support.model_server import MODELS, ModelServer


@pytest.fixture
async def server(monkeypatch):
    """A loopback model server, which the providers' variables point to."""
    async with ModelServer() as running:
        for name, value in running.environment.items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture(params=list(MODELS))
def wire(request):
    """The name of a model for each wire format."""
    return MODELS[request.param]
