"""Names the cause of a NaN or an infinity. The tracing is SQL, in sql/why/; this package drives it and words it."""

from dumpdb.query.why.explanation import Explanation
from dumpdb.query.why.search import why

__all__ = ["Explanation", "why"]
