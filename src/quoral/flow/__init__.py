"""Steps and builders, as frozen data."""
