"""The store that lives in one process and keeps the event objects themselves."""
