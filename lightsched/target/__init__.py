"""What a GPU offers, the GPUs that we know by name, and what any launch costs on one."""

from lightsched.target.target import Target

__all__ = ["Target"]
