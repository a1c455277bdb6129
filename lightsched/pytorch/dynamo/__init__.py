"""From the graphs that `torch.compile` captures to functions that it calls."""
