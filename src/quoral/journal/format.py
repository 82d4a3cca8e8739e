"""The version of the stored format: the events, the values inside them, and the stores' tables."""

FORMAT_VERSION = 2
