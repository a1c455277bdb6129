"""What can be counted and timed with no GPU."""
