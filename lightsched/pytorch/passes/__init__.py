"""Rewrites of an FX graph before it is lowered."""
