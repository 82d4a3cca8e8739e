"""Wires the store, engine, models and dispatcher together."""
