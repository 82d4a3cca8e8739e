"""What keeps the source easy to find one's way in: no import cycle, no class name twice, and helpful docstrings."""

import ast
import inspect
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import quoral
import quoral.testing

ROOT = Path(__file__).parent.parent


def check_cycles(folder, files):
    for name, source in {"__init__.py": "", "inner/__init__.py": "", **files}.items():
        path = folder / "shop" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    command = [sys.executable, ROOT / "scripts" / "check_import_cycles.py", folder]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    "closing_import",
    [
        "import shop.a",
        "from shop import a",
        "from ..a import Thing",
        "if TYPE_CHECKING:\n    from shop.a import Thing",
        "def later():\n    from shop.a import Thing",
        "from shop import Thing",
    ],
)
def test_lint_refuses_an_import_cycle_however_it_is_written(closing_import, tmp_path):
    files = {"__init__.pyi": "from .a import Thing", "a.py": "import shop.b", "b.py": "from shop.inner import c"}
    done = check_cycles(tmp_path, {**files, "inner/c.py": closing_import})
    assert done.returncode == 1
    assert "shop.b -> shop.inner.c" in done.stderr


def test_lint_allows_imports_both_ways_between_packages_if_no_modules_form_a_cycle(tmp_path):
    done = check_cycles(tmp_path, {"a.py": "import shop.inner.c", "inner/c.py": "import os, shop.b", "b.py": ""})
    assert done.returncode == 0, done.stderr


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for path in sorted((ROOT / "src").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    repeated = [f"{name}: {', '.join(found)}" for name, found in places.items() if len(found) > 1]
    assert not repeated, "\n".join(repeated)


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "quoral"


def documented_functions(value):
    """Each function that a user calls through `value`, with the text that an editor shows for it."""
    if not inspect.isclass(value):
        yield value, inspect.getdoc(value)
        return
    for name in dir(value):
        member = inspect.getattr_static(value, name, None)
        function = inspect.unwrap(member) if isinstance(member, classmethod | staticmethod) else member
        if inspect.isfunction(function) and is_ours(function) and not inspect.getfile(function).startswith("<"):
            if name == "__init__":
                yield function, f"{value.__doc__ or ''}\n{function.__doc__ or ''}"
            elif name == "__call__" or not name.startswith("_"):
                yield function, inspect.getdoc(getattr(value, name))


def docstring_faults(value):
    if inspect.isclass(value) and not value.__doc__:
        yield f"{value.__module__}.{value.__qualname__} has no docstring"
    for function, text in documented_functions(value):
        name = f"{function.__module__}.{function.__qualname__}"
        parameters = [each for each in inspect.signature(function).parameters if each not in ("self", "cls")]
        if not text:
            yield f"{name} has no docstring"
        # A name counts in backticks, or at the start of an entry under `Args:`.
        elif missing := [each for each in parameters if not re.search(rf"`\**{each}[`=]|^\s*\**{each}:", text, re.M)]:
            yield f"{name} does not describe {', '.join(missing)}"


@pytest.mark.parametrize("package", [quoral, quoral.testing], ids=lambda package: package.__name__)
def test_every_public_callable_has_a_docstring_that_names_each_parameter(package):
    values = [value for name in package.__all__ if callable(value := getattr(package, name)) and is_ours(value)]
    assert values
    faults = sorted({fault for value in values for fault in docstring_faults(value)})
    assert not faults, "\n".join(faults)
