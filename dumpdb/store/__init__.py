"""The DuckDB database: its file and locks, its format and SQL library, and the transactions that fill it.

- file.py: opens connections. drafts.py creates a file atomically, and empty.py makes the empty database.
- handover.py: lets `find --from` ask its question without opening the file again.
- versions.py: the format's version, and upgrades.
- library.py: installs the SQL library. rule_files.py adds the rules of `health`, and scripts.py reads sql/.
- writer.py: commits a dump's rows. staging.py holds them until then, and run_lookup.py finds each tensor's run.
- memory.py, query_optimizer.py: DuckDB's memory limit, threads and optimizer settings.
- write_ahead_log.py: where DuckDB keeps its log.
"""
