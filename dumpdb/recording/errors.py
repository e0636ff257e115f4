"""The exceptions of the recorder."""


class UnreplayableError(Exception):
    """A segment cannot be replayed. The message completes "It cannot be run again: "."""


class Stopped(SystemExit):
    """Ends a spoiled job if the user asked for that. `except Exception` lets it pass, and it prints no traceback."""
