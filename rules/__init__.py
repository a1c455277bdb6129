"""The scheduling rules: what to do with a group of stages. No CUDA text lives here."""
