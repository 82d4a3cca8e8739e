import pytest

from tests.studio.pages import crawl
from tests.studio.samples import fragile, offer, panel
from tests.studio.test_finding import run_batch
from tests.support.servers import Postgres, shared

pytestmark = pytest.mark.fleet


@pytest.fixture
def address():
    return shared(Postgres).fresh_address()


async def test_every_page_works_on_postgres_and_none_holds_the_password(client, run, address):
    await run(panel, "cv", id="panel")
    await run(offer, "Hire?", id="offer")
    await run_batch(address, fragile, ["1", "pear", [3]], "rows")
    pages = [response async for response in crawl(client)]
    assert {page.status_code for page in pages} == {200}
    assert "postgresql://tester@127.0.0.1" in pages[0].text
    assert not any(shared(Postgres).password in page.text for page in pages)
