"""A PTX interpreter in NumPy that checks bounds, alignment, initialisation and races. See docs/simulator.md."""

from lightsched.simulator.counters import Counters, Figures
from lightsched.simulator.faults import SimulatorError
from lightsched.simulator.launcher import launch
from lightsched.simulator.memory.space import Memory
from lightsched.simulator.memory.tensor_map import encode_tensor_map
from lightsched.simulator.ptx.program import Program, parse_ptx

__all__ = ["Counters", "Figures", "Memory", "Program", "SimulatorError", "encode_tensor_map", "launch", "parse_ptx"]
