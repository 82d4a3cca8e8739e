"""The bare OpenAI SDK with the shortcuts that Quoral takes through it, so that they do not count as Quoral's."""

from benchmarks.peers import peer_openai_sdk
from benchmarks.peers.common import Case
from quoral.models.lean_chat import post_as_given


def build(case: Case):
    return peer_openai_sdk.build(case, post_as_given)
