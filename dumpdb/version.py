"""Apart from the package's own module, which imports every layer."""

__version__ = "0.2.0"
