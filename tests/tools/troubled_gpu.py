"""What the doctor's second process calls in the tests: a stand-in GPU on which some kernels go wrong."""

import operator
import time

import pytest
from runtime import cuda_stand_in


def caller(gpu, troubles):
    """`troubles` maps a word in a kernel's name to "hang", "fault" or "nothing"."""
    patch = pytest.MonkeyPatch()
    cuda_stand_in.Machine([gpu], driver_version=13000).install(patch)
    launch, faults = cuda_stand_in.simulator.launch, []

    def troubled_launch(program, name, *arguments):
        trouble = next((trouble for word, trouble in troubles.items() if word in name), None)
        if trouble == "hang":
            time.sleep(600)
        if trouble == "fault":
            faults.append("CUDA_ERROR_ILLEGAL_ADDRESS")
        if faults:  # for good, as on a GPU
            raise RuntimeError(faults[0])
        if trouble != "nothing":
            launch(program, name, *arguments)

    patch.setattr(cuda_stand_in.simulator, "launch", troubled_launch)
    return operator.call
