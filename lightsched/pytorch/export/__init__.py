"""An ExportedProgram as one function."""
