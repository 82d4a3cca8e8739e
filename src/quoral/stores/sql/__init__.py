"""What the SQLite and PostgreSQL stores share, which is all but their connections."""
