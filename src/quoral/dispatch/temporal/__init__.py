"""Dispatch by Temporal."""
