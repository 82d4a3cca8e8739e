"""Dispatch by Temporal. The store stays the only record; Temporal is told which ids to look at.

Each root and each queued child has a small Temporal workflow. A commit that makes one ready is followed by a
signal that also starts its workflow if need be, so telling Temporal twice does no harm. If a process dies
between the commit and the signal, the workers find the ready execution in the store and send it themselves.

Only the store's lease says whether a worker is alive. When it ends, the other workers complete that worker's
activities, so that Temporal schedules new ones.
"""

from importlib.util import find_spec

from quoral.core.errors import ConfigurationError
from quoral.dispatch.dispatcher import Dispatcher
from quoral.dispatch.runner import Runner


def temporal_dispatcher(runner: Runner, option: object) -> Dispatcher:
    """`option` is a server's `HOST:PORT`, or `True` to take that too from Temporal's own configuration."""
    if option is not True and not isinstance(option, str):
        raise ConfigurationError(f"temporal= takes an address such as 'localhost:7233', or True, not {type(option)}")
    if find_spec("temporalio") is None:
        raise ConfigurationError("Temporal needs its SDK: install Quoral with its extra 'temporal'")
    if runner.store.address.startswith(("memory", "sqlite:")):
        raise ConfigurationError(
            f"Temporal needs a PostgreSQL store that callers and workers share, not {runner.store.address}. "
            "Set QUORAL_STORE, --store or App(store=) to 'postgresql://USER@HOST/DATABASE'"
        )
    from quoral.dispatch.temporal.dispatcher import TemporalDispatcher
    from quoral.dispatch.temporal.server import Server

    return TemporalDispatcher(runner, Server(option if isinstance(option, str) else None))
