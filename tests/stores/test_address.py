import subprocess
import sys
from datetime import timedelta

import pytest

from quoral.core.errors import ConfigurationError
from quoral.stores import address as addresses


def store_at(address):
    return addresses.store_at(address, lease=timedelta(seconds=30))


def test_the_default_is_the_environments_store_and_then_a_file_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert store_at(None).address == f"sqlite:///{tmp_path.resolve()}/.quoral/quoral.db"
    monkeypatch.setenv("QUORAL_STORE", "memory")
    assert store_at(None).address == "memory"
    assert list(tmp_path.iterdir()) == []


async def test_the_default_store_keeps_itself_out_of_version_control(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await (store := store_at(None)).open()
    await store.close()
    assert (tmp_path / ".quoral" / ".gitignore").read_text() == "*\n"


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("postgresql://me:hunter2@db:5432/app?sslmode=require", "postgresql://me@db:5432/app?sslmode=require"),
        ("postgres://db,[::1]:6432/app?password=hunter2&schema=runs", "postgres://db,[::1]:6432/app?schema=runs"),
        ("postgresql://me:hunter2%2F%40@/app?host=/tmp", "postgresql://me@/app?host=/tmp"),
        ("postgresql://", "postgresql://"),
    ],
)
def test_a_postgres_address_is_shown_without_its_password(address, shown):
    assert store_at(address).address == shown


@pytest.mark.parametrize(
    "address",
    [
        "",
        "runs.db",
        "sqlite://runs.db",
        "sqlite:///",
        "sqlite:///:memory:",
        "mysql://me:hunter2@db/app",
        "me:hunter2@db/app",
        "host=db password=hunter2",
        "postgresql://me:hunter2/x@db/app",
        "postgresql://me:x@hunter2@db/app",
        "postgresql://me:hunter2",
        "postgresql://db/app?password=x&hunter2",
        "postgresql://me:hunter2@db/app?schema=a;b",
        7,
    ],
)
def test_a_bad_address_is_refused_without_repeating_a_password(address):
    with pytest.raises(ConfigurationError) as caught:
        store_at(address)
    assert "hunter2" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    with pytest.raises(ConfigurationError, match="extra 'postgres'"):
        store_at("postgresql://db/app")


def test_importing_quoral_loads_no_database_driver():
    code = "import sys, quoral; sys.exit(bool({'sqlite3', 'asyncpg', 'temporalio'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
