"""Whole models in PyTorch, for the sections that time them and for those that count."""
