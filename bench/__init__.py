"""lightsched's benchmark. Run `python -m bench --help` from a checkout; docs/performance.md has the method."""
