"""Helpers for testing workflows without a model or real time."""
