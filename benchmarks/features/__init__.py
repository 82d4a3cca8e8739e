"""Times each feature through the library, the command and HTTP. See `__main__`."""
