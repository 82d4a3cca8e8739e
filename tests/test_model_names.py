"""The models that the README, docs, starter, examples and hints name are ones that their provider still serves."""

import re
from pathlib import Path

import pytest
from pydantic_ai.models import known_model_names
from pydantic_ai.providers import infer_provider_class

ROOT = Path(__file__).parents[1]
_NAME = re.compile(r"(?<![\w/.-])(?:(?P<provider>[a-z-]+):)?(?P<name>(?P<family>gpt|claude|gemini)-[\w.-]*\w)")
_MAKERS = {"gpt": "openai", "claude": "anthropic", "gemini": "google"}


def advertised():
    """Each name, with or without its provider, and one file that has it."""
    folders = (path for folder in ("docs", "examples", "src") for path in (ROOT / folder).rglob("*"))
    return {
        found[0]: path.relative_to(ROOT)
        for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *folders)
        if path.suffix in (".md", ".py", ".txt", ".html")
        for found in _NAME.finditer(path.read_text())
        if not found["name"].startswith("gpt-oss")  # Open weights, which nobody can retire.
        and (found["provider"] or not path.match("quoral/*/*.py"))  # Code that tests for a name does not offer it.
    }


def deprecation(name):
    found = _NAME.fullmatch(name)
    provider = infer_provider_class(found["provider"] or _MAKERS[found["family"]])
    return provider.model_profile(found["name"]).get("deprecation")


@pytest.mark.parametrize("name", sorted(advertised()))
def test_an_advertised_model_is_known_and_not_deprecated(name):
    assert ":" not in name or name in known_model_names()
    assert deprecation(name) is None, f"{advertised()[name]} names it"


def test_the_check_finds_names_and_knows_retired_ones():
    assert {name.partition(":")[0] for name in advertised()} >= {"openai", "anthropic"}
    assert deprecation("gpt-5-mini") and deprecation("anthropic:claude-3-opus-20240229")
