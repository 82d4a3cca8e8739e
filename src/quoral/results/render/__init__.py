"""Results for people: as a summary, a timeline and HTML."""
