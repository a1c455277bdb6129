"""The two ways in: a TVMScript reader and a Python builder. Both give a verified Module."""

from lightsched.frontend.source import as_module, load, parse

__all__ = ["as_module", "load", "parse"]
