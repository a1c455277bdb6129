"""The backend of `torch.compile(model, backend="lightsched")`. Nothing else in lightsched imports PyTorch."""

from lightsched.pytorch.inspection import explain, saved_bytes, schedules

__all__ = ["explain", "saved_bytes", "schedules"]
