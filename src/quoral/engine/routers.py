"""Asks a router, by code or by model, which route to take."""

from enum import Enum

from quoral.analysis.plan import RouteNode, StepNode
from quoral.core.errors import DepthLimitExceededError, InvalidOutputError
from quoral.core.paths import StepPath
from quoral.core.runtime import RouteOption
from quoral.core.values import Choice
from quoral.engine.context import StepContext
from quoral.engine.frame import Frame
from quoral.engine.steps import call_function, model_inputs


async def choose(routing: RouteNode, node: StepNode, frame: Frame, path: StepPath, context: StepContext) -> list[str]:
    """The route's name, then those of its optional branches that should run."""
    if node.function is not None:
        choice = await call_function(node, frame, path, context)
    else:
        options = _options(routing, context)
        inputs = model_inputs(node.params, frame.scope)
        choice = await frame.env.services.models.choose(node.step, inputs, options, context)
    name, optional = (choice.route, choice.optional) if isinstance(choice, Choice) else (choice, ())
    name = name.value if isinstance(name, Enum) else name
    route = next((route for route in routing.routes if route.name == name), None)
    if route is None:
        names = ", ".join(repr(route.name) for route in routing.routes)
        raise InvalidOutputError(f"it chose {name!r}, and the routes are {names}")
    wanted = {optional} if isinstance(optional, str) else {getattr(each, "name", each) for each in optional}
    known = [branch.name for branch in route.optional]
    if unknown := wanted.difference(known):
        raise InvalidOutputError(f"route {route.name!r} has no optional branch {min(map(str, unknown))!r}")
    return [route.name, *(name for name in known if name in wanted)]


def _options(routing: RouteNode, context: StepContext) -> list[RouteOption]:
    """What a model may pick from. At `max_depth`, nothing that recurses."""
    deeper = context.can_recurse
    options = [
        RouteOption(route.name, route.when, tuple((b.name, b.when) for b in route.optional if deeper or not b.recurses))
        for route in routing.routes
        if deeper or not route.recurses
    ]
    if not options:
        raise DepthLimitExceededError(f"every route of {routing.router.name} recurses, and this is max_depth")
    return options
