"""Pydantic AI's models as backends."""
