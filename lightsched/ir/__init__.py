"""The immutable IR: expressions, stages and functions, with a printer and a verifier."""
