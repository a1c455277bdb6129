"""lightsched's benchmark. Run `python -m bench --help` from a checkout; docs/benchmark.md has the method."""
