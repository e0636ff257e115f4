"""The Python API over sql/."""
