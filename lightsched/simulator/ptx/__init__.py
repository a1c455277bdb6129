"""From PTX text to a kernel that is ready to run."""
