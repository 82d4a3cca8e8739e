"""Where journals are kept: memory, SQLite and PostgreSQL."""
