"""From IR expressions to CUDA statements, structs and entry points."""
