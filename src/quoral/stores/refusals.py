"""The wording of what every store refuses."""

from quoral.core.errors import LeaseLostError, PauseClosedError, StoreError
from quoral.stores.contract import ExecutionExistsError


def lease_lost(execution_id: str) -> LeaseLostError:
    return LeaseLostError(f"this process no longer owns execution {execution_id!r}, so the store refused its write")


def execution_exists(execution_id: str) -> ExecutionExistsError:
    return ExecutionExistsError(f"execution {execution_id!r} already exists")


def pause_closed(pause_id: str) -> PauseClosedError:
    return PauseClosedError(f"pause {pause_id!r} is not open: it was answered, has expired or was withdrawn")


def inherited(address: str) -> StoreError:
    return StoreError(
        f"the store {address} was opened before this process was forked, and its connections are the parent's. "
        "Open the App after the fork"
    )


def not_open(address: str) -> StoreError:
    return StoreError(f"the store {address} is not open")
