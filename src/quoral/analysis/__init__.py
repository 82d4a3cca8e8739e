"""Turns a flow into a checked plan."""
