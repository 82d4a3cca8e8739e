"""Which budgets a root execution runs under.

A budget is of one of two kinds, with a key or without, and takes the place only of one of its own kind. So a customer's
monthly budget leaves the limit for one run in force, and the other way round.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from quoral.core.money import Budget, PoolLimit
from quoral.journal.events import Terms


class Limits(Struct, frozen=True):
    """An execution's budgets of one kind. In a batch's row, the batch's comes before the workflow's."""

    each: tuple[PoolLimit, ...]
    is_given: bool
    """Whether a caller named the first."""


def first_of_kind(budgets: Iterable[Budget | None], *, is_keyed: bool) -> Budget | None:
    return next((each for each in budgets if each is not None and (each.key is not None) is is_keyed), None)


def limits_of(terms: Terms, *, is_keyed: bool) -> Limits:
    each = tuple(limit for limit in terms.budgets if (limit.key is not None) is is_keyed)
    is_first_given = terms.is_budget_given and each[:1] == terms.budgets[:1]
    return Limits(each, bool(each) and (is_first_given or (is_keyed and terms.is_keyed_budget_given)))


def with_limits(terms: Terms, choose: Callable[[bool], Limits]) -> Terms:
    """`terms` with the budgets that `choose(is_keyed)` gives for each kind."""
    plain, keyed = choose(False), choose(True)
    return replace(
        terms, budgets=plain.each + keyed.each, is_budget_given=plain.is_given, is_keyed_budget_given=keyed.is_given
    )
