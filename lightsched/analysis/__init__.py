"""Facts about stages: index arithmetic, inlining, contraction matching and vector proofs."""
