import pytest

from quoral import App, StoreError
from quoral.core.redaction import redact
from tests.support.servers import Postgres, shared

pytestmark = pytest.mark.fleet


@pytest.mark.parametrize("password", ["tester", "password", "postgres"])
async def test_a_mask_does_not_give_away_a_password_that_is_also_a_word_of_the_error(password):
    server = shared(Postgres)
    with pytest.raises(StoreError, match='password authentication failed for user "tester"') as caught:
        await App(store=server.address.replace(server.password, password)).__aenter__()
    assert redact(str(caught.value)) == str(caught.value)
