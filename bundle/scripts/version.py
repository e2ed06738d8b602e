"""The version, which must be known without package metadata: the bundle also runs from its own folder."""

__version__ = "0.1.0"
