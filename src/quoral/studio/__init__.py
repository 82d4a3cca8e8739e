"""A local web view of a store."""
