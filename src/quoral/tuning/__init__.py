"""Choosing a vote from recorded answers, without calling a model."""
