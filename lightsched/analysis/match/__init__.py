"""What a stage is: a contraction, an attention, a mask or a monoid."""
