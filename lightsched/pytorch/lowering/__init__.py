"""ATen operators as stages."""
