"""From a function to named launches: partitioning, the rule chain, and what a schedule reports."""
