"""Arithmetic on indices: canonical forms, proofs, inverses and addresses."""
