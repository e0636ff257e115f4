"""One HTML page on a dump, which needs no other file and no network."""

from dumpdb.report.page import write_report

__all__ = ["write_report"]
