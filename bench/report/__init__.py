"""Results as data, tables and charts."""
