"""A PTX interpreter in NumPy that checks bounds, alignment, initialisation and races. See docs/simulator.md."""

from lightsched.simulator.counters import Counters, Figures
from lightsched.simulator.faults import SimulatorError
from lightsched.simulator.launcher import launch
from lightsched.simulator.memory import Memory
from lightsched.simulator.program import Program, parse_ptx
from lightsched.simulator.tensor_map import encode_tensor_map

__all__ = ["Counters", "Figures", "Memory", "Program", "SimulatorError", "encode_tensor_map", "launch", "parse_ptx"]
