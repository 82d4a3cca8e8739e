"""The `App` of the commands that run a user's code, and how a signal stops it."""

import asyncio
import inspect
import os
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

import typer
from msgspec import Struct

from quoral.analysis.plan import Plan
from quoral.analysis.workflow import Workflow
from quoral.app.app import App
from quoral.cli.loading import load_file, split_target, user_errors
from quoral.cli.output import command_line
from quoral.cli.run.revision import Versions
from quoral.core.checks import check_identifier
from quoral.core.error_records import ErrorRecord
from quoral.core.errors import ConfigurationError, QuoralError
from quoral.core.money import KEYED_POOL_PREFIX, Budget
from quoral.core.periods import Period
from quoral.core.redaction import redact
from quoral.core.tags import written_tags
from quoral.dispatch.dispatcher import plans_below
from quoral.models.service import MODEL_VARIABLE, Models

T = TypeVar("T")
OPTIONS_NAME = "app_options"
ROWS_AT_ONCE = 32
_SIGNAL_POLL_SECONDS = 0.5


class HostedApp(App):
    """The app of a command."""

    @property
    def models(self) -> Models:
        """Tells what each step would send today."""
        return self._host.models

    def prefer_budget(self, budget: Budget) -> None:
        """Make `budget` the default of its kind. A default of the other kind stays."""
        self._service.default_budgets = (budget, *self._service.default_budgets)

    def versions(self, root: Plan) -> Versions:
        """Those of `root` and of each workflow below it."""
        models = self._host.models
        return {
            name: (plan.digest, plan.prompt_version, models.version(plan.model_steps), models.settings_versions(plan))
            for name, plan in plans_below(root).items()
        }


class CommandJob(Struct, frozen=True):
    """What both forms of `quoral run` were asked to do."""

    target: str
    workflow: Workflow[Any, Any]
    model: str | None
    store: str | None
    budget: Budget | None
    retry: bool
    results: TextIO
    """The real standard output."""
    tags: dict[str, str] = {}
    thread: str | None = None
    reuse: str | None = None

    def app(self) -> AbstractAsyncContextManager[HostedApp]:
        """Opens the app that runs this job."""
        return hosted_app([self.target], [self.workflow], model=self.model, store=self.store)

    def command(self, app: App, *options: str) -> str | None:
        """The command that continues this one, unless the store ends with the process."""
        if app.store.address == "memory":
            return None
        words = [*options, "--model", redact(self.model)] if self.model else [*options]
        if self.reuse is not None:
            words += "--reuse", self.reuse
        for name in ("usd", "tokens", "calls"):  # The store has no budget until the first row is stored.
            if (limit := getattr(self.budget, name, None)) is not None:
                words += f"--max-{name}", str(limit)
        for name in ("key", "per"):
            if (sharing := getattr(self.budget, name, None)) is not None:
                words += f"--budget-{name}", sharing
        for tag in written_tags(self.tags):
            words += "--tag", tag
        return command_line("run", self.target, *words, store=self.store and app.store.address)

    def larger_budget(self, exceeded: ErrorRecord) -> str:
        """What to ask for after `exceeded`, which may come from another budget than the one that `command` names."""
        pool, given = str(exceeded.details.get("pool")), self.budget and self.budget.key
        key = pool.removeprefix(KEYED_POOL_PREFIX) if pool.startswith(KEYED_POOL_PREFIX) else None
        if key == given:
            return "a larger budget"
        how = "leave out --budget-key and --budget-per" if key is None else f"give it with --budget-key {key!r}"
        return f"a larger budget ({how})"


@contextmanager
def result_errors(output: Path | None, go_on: str | None) -> Iterator[None]:
    """Report a result that cannot be written, as on a full disk, with the command that gets it from the store."""
    try:
        yield
    except BrokenPipeError:  # The reader has seen enough, as with `head`.
        raise
    except OSError as error:
        problem = f"cannot write {output or 'standard output'}: {error.strerror or error}"
        raise QuoralError(problem + (f"; nothing is lost, continue with: {go_on}" if go_on else "")) from None


def choose_model(model: str | None) -> None:
    """Set the default model. Call it before loading the user's file, which may otherwise choose a scripted model."""
    if model:
        os.environ[MODEL_VARIABLE] = model


def budget_of(
    usd: str | None, tokens: int | None, calls: int | None, key: str | None = None, per: Period | None = None
) -> Budget | None:
    """The budget of the `--max-*` and `--budget-*` options, if any. Raises `ConfigurationError` for a bad one."""
    if key is not None:
        check_identifier("--budget-key", key, ConfigurationError)
    elif per is not None:
        raise ConfigurationError("--budget-per needs --budget-key, which says whose budget renews")
    if usd is None and tokens is None and calls is None:
        if key is not None:
            raise ConfigurationError("--budget-key needs a limit: --max-usd, --max-tokens or --max-calls")
        return None
    try:
        return Budget(usd=usd and usd.removeprefix("$"), tokens=tokens, calls=calls, key=key, per=per)
    except ValueError:
        raise ConfigurationError(f"--max-usd takes an amount of zero or more, such as 0.25, not {usd!r}") from None


@asynccontextmanager
async def hosted_app(
    targets: Sequence[str], workflows: Sequence[Workflow[Any, Any]], *, budget: Budget | None = None, **given: object
) -> AsyncIterator[HostedApp]:
    """An open app with the `app_options` of the first file that has them, overridden by the options in `given`."""
    async with AsyncExitStack() as stack:
        options = await _file_options(targets, stack)
        options |= {name: value for name, value in given.items() if value is not None}
        options["workflows"] = list(dict.fromkeys([*workflows, *options.get("workflows", ())]))
        try:
            app = HostedApp(**options)
        except (TypeError, ValueError) as error:
            raise ConfigurationError(f"{OPTIONS_NAME} does not fit App: {error}") from None
        if budget is not None:
            app.prefer_budget(budget)
        yield await stack.enter_async_context(app)


async def _file_options(targets: Sequence[str], stack: AsyncExitStack) -> dict[str, Any]:
    modules = (load_file(split_target(target)[0]) for target in targets)
    options: Any = next((vars(module)[OPTIONS_NAME] for module in modules if OPTIONS_NAME in vars(module)), {})
    with user_errors(f"{OPTIONS_NAME} failed"):
        options = options() if callable(options) else options
        if isinstance(options, AbstractAsyncContextManager):
            options = await stack.enter_async_context(options)
        elif inspect.isawaitable(options):
            options = await options
    if not isinstance(options, Mapping):
        raise ConfigurationError(
            f"{OPTIONS_NAME} must be a dict of App's options, or a function or an @asynccontextmanager that gives one, "
            f"not {type(options).__name__}"
        )
    return dict(options)


def run_until_signal(work: Coroutine[Any, Any, T], *, gently: Callable[[], None] | None = None) -> T:
    """Run `work`. Each SIGINT or SIGTERM takes the next step: call `gently`, cancel `work`, exit at once.

    Raises `typer.Exit`, with the signal's exit code, if `work` was cancelled.
    """
    received: list[int] = []
    names = ("SIGINT", "SIGTERM", "SIGBREAK")  # The last is Ctrl-Break, on Windows.
    earlier = {number: signal.getsignal(number) for number in signal.Signals if number.name in names}

    async def guarded() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(work)
        steps: list[Callable[[], object]] = [gently, task.cancel] if gently else [task.cancel]

        def on_signal(number: int, _: object) -> None:
            received.append(number)
            if not steps or loop.is_closed():
                os._exit(128 + number)
            loop.call_soon_threadsafe(steps.pop(0))

        for number in earlier:
            signal.signal(number, on_signal)
        # The system may give a signal to another thread, and Python handles it only once this one is awake.
        while not task.done():
            await asyncio.wait([task], timeout=_SIGNAL_POLL_SECONDS)
        return task.result()

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        if not received:
            raise
        raise typer.Exit(128 + received[0]) from None
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
