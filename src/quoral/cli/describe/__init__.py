"""`quoral describe`."""
