"""Workflows over HTTP: an OpenAI-compatible endpoint, and routes for executions and pauses."""

from quoral.server.site import create_app

__all__ = ["create_app"]
