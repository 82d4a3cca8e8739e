"""Lets several branches write one field of the state."""

from collections.abc import Callable
from typing import Any


class Reducer:
    """Declares how a join combines writes to a field: `count: Annotated[int, Reducer(operator.add)]`.

    When several branches wrote the field, the join starts from the first one's value and calls
    `function(so_far, contribution)` for each of the others, in listed order. A contribution is what the
    function would have to be given to turn the value at the launch into the branch's: 1 for `count += 1`
    under `operator.add`, whatever the count was, and the value itself under `max`. To find it the join calls
    the function on parts of the branch's value too, so it must have no side effects. If the function cannot lead to
    what a branch left in the field, the join fails with `StateConflictError`.

    Args:
        function: Takes the value so far and one contribution, and gives the next value.

    Raises:
        TypeError: `function` is not callable.
    """

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        if not callable(function):
            raise TypeError(f"Reducer takes a function of two values, such as operator.add, not {function!r}")
        self.function = function

    def __repr__(self) -> str:
        return f"Reducer({getattr(self.function, '__name__', type(self.function).__name__)})"
