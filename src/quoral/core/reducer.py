"""Lets several branches write one field of the state."""

from collections.abc import Callable
from typing import Any


class Reducer:
    """Declares how a join combines writes to a field: `count: Annotated[int, Reducer(operator.add)]`.

    When several branches wrote the field, the join starts from the first one's value and calls
    `function(so_far, contribution)` for each of the others, in listed order. Under `operator.add`, `count += 1`
    contributes 1 whatever the count was. Contributions are known for `+`, `|`, `*`, `max` and `min`. Any other function
    needs `contribution` or `associative`, or the workflow is refused when it is built. Where a contribution cannot be
    worked out, the join fails with `StateConflictError`.

    Args:
        function: Takes the value so far and one contribution, and gives the next value. It must have no side
            effects.
        contribution: Takes a branch's value and the value at the launch, and gives what the branch contributed.
        associative: Declares that `f(f(a, b), c)` equals `f(a, f(b, c))`. The function then gets each branch's whole
            value, if the value at the launch is neutral for it, as an empty one is.

    Raises:
        TypeError: `function` or `contribution` is not callable.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        *,
        contribution: Callable[[Any, Any], Any] | None = None,
        associative: bool = False,
    ) -> None:
        for each in (function, function if contribution is None else contribution):
            if not callable(each):
                raise TypeError(f"Reducer takes a function of two values, such as operator.add, not {each!r}")
        self.function = function
        self.contribution = contribution
        self.associative = associative

    def __repr__(self) -> str:
        return f"Reducer({getattr(self.function, '__name__', type(self.function).__name__)})"
