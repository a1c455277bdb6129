"""What the command line runs: the checker, the profiler and the doctor."""
