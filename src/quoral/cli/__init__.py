"""The `quoral` command."""
