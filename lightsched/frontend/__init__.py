"""The two ways in: a TVMScript reader and a Python builder. Both give a verified Module."""

from lightsched.frontend.source import load, parse

__all__ = ["load", "parse"]
