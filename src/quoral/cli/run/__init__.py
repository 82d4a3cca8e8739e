"""`quoral run`."""
