"""Reads and writes files of rows: CSV, TSV, JSON Lines and JSON arrays. Start at `reading.read_table`."""
