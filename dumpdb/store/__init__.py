"""The DuckDB file: its schema and version, its locks, and the transactions that fill it."""
