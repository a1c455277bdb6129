"""lightsched as a pass of TVM's, in DLight's place. This package alone imports TVM."""

from importlib.util import find_spec

if find_spec("tvm") is None:
    raise ImportError("lightsched.tvm needs TVM; run: pip install 'lightsched[tvm]'")

from lightsched.tvm.passes import ApplyDefaultSchedule, Outcome, get_default_pipeline

__all__ = ["ApplyDefaultSchedule", "Outcome", "get_default_pipeline"]
