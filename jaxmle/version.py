"""The version of the package, which a checkpoint records."""

__version__ = "0.4.0"
