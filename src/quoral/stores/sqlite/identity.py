"""Notices that an open store's files were deleted, moved or replaced. SQLite would write on to the old ones."""

import os
from pathlib import Path

from quoral.stores.contract import StoreGoneError


class Identity:
    """Which files the database and its WAL are. Make it while a connection has both open."""

    def __init__(self, path: Path, address: str) -> None:
        self._address = address
        self._inodes = {name: _inode(name) for name in (str(path), f"{path}-wal")}

    def error(self) -> StoreGoneError | None:
        """What to fail with, unless both paths still lead to those files."""
        for name, inode in self._inodes.items():
            if inode is not None and (found := _inode(name)) != inode:
                what = "deleted or moved" if found is None else "replaced"
                return StoreGoneError(
                    f"the store {self._address} cannot be used: {os.path.basename(name)} was {what} while it was "
                    "open. Put it back, or restart this process to use what is there now"
                )
        return None


def _inode(name: str) -> tuple[int, int] | None:
    try:
        status = os.stat(name)
    except OSError:
        return None
    return status.st_dev, status.st_ino
