"""The meaning of a function, computed with NumPy and sharing no analysis with the scheduler."""

from lightsched.reference.functions import reference_at, reference_of

__all__ = ["reference_at", "reference_of"]
