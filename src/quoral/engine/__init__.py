"""The interpreter of a plan."""
