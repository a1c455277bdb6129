"""The simulated memories, and the checks on each access."""
