"""Ingest: finds the parts of a dump, runs their plans on workers, and hands the rows to the store.

The package is not called `ingest`, which would hide the function `dumpdb.ingest`.
"""
