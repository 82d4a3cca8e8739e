"""Finds the workflows that `FILE[:WORKFLOW]` names."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from quoral.analysis.workflow import Workflow
from quoral.core.error_records import describe_error
from quoral.core.errors import FlowError, UsageError
from quoral.core.redaction import redact
from quoral.core.tracebacks import user_frames


def load_workflows(target: str) -> list[Workflow[Any, Any]]:
    """The workflow that `FILE:WORKFLOW` names, by variable, or by name with all its versions; or all in `FILE`."""
    path, wanted = split_target(target)
    found = {name: value for name, value in vars(load_file(path)).items() if isinstance(value, Workflow)}
    if not found:
        raise UsageError(f"{path} has no Workflow at its top level")
    workflows = list(dict.fromkeys(found.values()))
    if wanted is None:
        return workflows
    chosen = [workflow for workflow in workflows if workflow.name == wanted]
    if wanted in found and found[wanted] not in chosen:
        return [found[wanted]]
    if not chosen:
        raise UsageError(f"{path} has no workflow {wanted!r}; it has {_names(workflows)}")
    return chosen


def load_workflow(target: str) -> Workflow[Any, Any]:
    """One workflow. In a file that has several, that is the last version of the only one that is no child."""
    workflows = load_workflows(target)
    children = {child for workflow in workflows for child in workflow.plan.children}
    roots = list({workflow.name: workflow for workflow in workflows if workflow not in children}.values())
    if len(roots) != 1:
        raise UsageError(f"{target} has several workflows ({_names(roots)}); name one, as in {target}:{roots[0].name}")
    return roots[0]


def split_target(target: str) -> tuple[Path, str | None]:
    """The file and the workflow's name in `FILE[:WORKFLOW]`."""
    file, separator, name = target.rpartition(".py:")
    return (Path(f"{file}.py"), name or None) if separator else (Path(target), None)


def load_file(path: Path) -> ModuleType:
    """Import a file, once, as `python FILE` would find it, but without running its `__main__` block."""
    if not path.is_file():
        raise UsageError(f"{path} is a folder; name a Python file" if path.is_dir() else f"there is no file {path}")
    file = path.resolve()
    name, folder = _import_name(file)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    if (loaded := sys.modules.get(name)) is not None:
        if getattr(loaded, "__file__", None) and Path(str(loaded.__file__)).resolve() == file:
            return loaded
        raise UsageError(f"{path} has the name of the module {name!r}, which is already in use; rename the file")
    with user_errors(f"{path} could not be loaded"):
        return _execute(name, file) if folder == file.parent else importlib.import_module(name)


@contextmanager
def user_errors(what: str) -> Iterator[None]:
    """Turn what a user's own code raises into one message that shows where."""
    try:
        yield
    except FlowError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what}: {describe_error(error)}{_where(error)}") from None


def _import_name(file: Path) -> tuple[str, Path]:
    """Stored errors name their class by module, so a file must have the name that `import` would give it."""
    parts, folder = [file.stem], file.parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        parts.insert(0, folder.name)
        folder = folder.parent
    return ".".join(parts).removesuffix(".__init__"), folder


def _execute(name: str, file: Path) -> ModuleType:
    loader = SourceFileLoader(name, str(file))
    module = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=str(file)))
    module.__file__ = str(file)
    sys.modules[name] = module
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _where(error: BaseException) -> str:
    """The user's own lines that led to `error`."""
    frames = [(frame.filename, frame.lineno, frame.line) for frame in user_frames(error)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno, error.text))
    return "".join(f"\n  {file}:{line}: {redact(text or '').strip()}" for file, line, text in frames[-5:])


def _names(workflows: list[Workflow[Any, Any]]) -> str:
    return ", ".join(dict.fromkeys(workflow.name for workflow in workflows))
