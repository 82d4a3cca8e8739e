import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import quoral
import quoral.testing

ROOT = Path(__file__).parent.parent
HEAVY = {
    "pydantic_ai",
    "openai",
    "anthropic",
    "genai_prices",
    "rich",
    "typer",
    "opentelemetry",
    "jsonschema",
    "asyncpg",
}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_every_public_name_loads_no_model_library():
    loaded = run(sys.executable, "-c", "from quoral import *; import sys; print(*sys.modules)").split()
    assert HEAVY.isdisjoint(loaded)


def test_a_program_loads_the_parts_that_it_uses():
    def loaded_by(code):
        code = f"import sys; from quoral import Agent, App, Workflow, action, start; {code}; print(*sys.modules)"
        return " ".join(run(sys.executable, "-c", code).split())

    declare = "flow = Workflow('w', start(int).finish(int))"
    execute = f"{declare}; App(store='memory').execute_sync(flow, 1)"
    assert not re.findall(r"quoral\.(?:app\.forking|stores\.sql)\S*", loaded_by(execute))


@pytest.mark.parametrize("package", [quoral, quoral.testing], ids=lambda package: package.__name__)
def test_the_reference_lists_exactly_the_public_names(package):
    page = (ROOT / "docs" / "api.md").read_text()
    section = re.split(r"^## ", page, flags=re.M)
    (body,) = (part for part in section if part.startswith(f"`{package.__name__}`\n"))
    cells = re.findall(r"^\| (`.*?`) \|", body, re.M)
    listed = {name for cell in cells for name in re.findall(r"(?:^|`, )`@?(\w+)", cell)}
    assert listed == set(package.__all__)
    assert all(getattr(package, name) is not None for name in package.__all__)


@pytest.fixture
def clone(tmp_path):
    """The project's files as a repository of their own, so that uncommitted work is tested too."""
    folder = tmp_path / "clone"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "test", cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_example_outside_the_checkout(source, clone, tmp_path):
    (command,) = re.findall(r'^pip install "(.*git\+.*?)"', (ROOT / "README.md").read_text(), re.M)
    requirement = command.replace("$REPOSITORY_URL", clone.as_uri())
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, clone)
        (requirement,) = tmp_path.glob("*.whl")
    target, options = tmp_path / "site", ["--no-deps", "--no-build-isolation", "--no-index"]
    run(sys.executable, "-m", "pip", "install", *options, "--target", target, requirement)
    shutil.copy(ROOT / "examples" / "panel.py", tmp_path)

    # `-S` leaves out the editable install; the dependencies are put back by path.
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(target), *(each for each in sys.path if each.endswith("-packages"))]),
    }
    command = [sys.executable, "-S", target / "bin" / "quoral", "run", "panel.py", "--input", '{"cv": "Python"}']
    assert re.sub(r"\s", "", run(*command, cwd=tmp_path, env=environment)) == '{"mean":7.5}'
    shipped = {path.relative_to(target) for path in (target / "quoral").rglob("*") if path.is_file()}
    assert {path.relative_to(clone / "src") for path in (clone / "src").rglob("*.*")} <= shipped
