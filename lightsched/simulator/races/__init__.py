"""Which accesses are ordered, and which race."""
