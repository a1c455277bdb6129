"""The backend of `torch.compile(model, backend="lightsched")`. Nothing else in lightsched imports PyTorch."""

from lightsched.pytorch.inspection import explain, schedules

__all__ = ["explain", "schedules"]
