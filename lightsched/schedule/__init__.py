"""From a function to a list of launches: targets, partitioning and the rule chain."""
