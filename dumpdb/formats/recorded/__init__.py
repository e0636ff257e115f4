"""What dumpdb's own recorder writes. docs/recording-format.md describes the files."""
