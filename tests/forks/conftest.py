from pathlib import Path

import pytest

from quoral.app.exports import export_json
from quoral.cli.output import json_text
from tests.stores.conftest import address as address


@pytest.fixture
def export(tmp_path):
    async def write(app, id) -> Path:
        path = tmp_path / f"{id}.json"
        path.write_text(json_text(await export_json(app.store, id)), encoding="utf-8")
        return path

    return write
