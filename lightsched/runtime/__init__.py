"""Compiling and running schedules, on a GPU through CuPy or on the PTX simulator."""
