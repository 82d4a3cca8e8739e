"""A step alone, where its request is sent whole, and in a quorum, where it is streamed."""

from quoral import Workflow, minutes, start


def _alone(step, output=None):
    return Workflow("alone", start(str).to(step).finish(output or step.output))


def _in_quorum(step, output=None):
    launch = start(str).parallel(step).join_quorum(min=1, deadline=minutes(1))
    return Workflow("quorum", launch.finish(output or step.output))


PLACES = {"alone": _alone, "quorum": _in_quorum}
