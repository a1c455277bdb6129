"""Which stages one kernel can compute together, and how."""
