"""The two model examples. Each exits with an error unless it agrees with eager PyTorch."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightsched.pytorch import schedules

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("example", ["resnet50.py", "distilbert.py"])
def test_example_agrees_with_eager(harness, example, dtype):
    pytest.importorskip("transformers")
    subprocess.run([sys.executable, EXAMPLES / example, "--dtype", dtype, "--device", harness.device], check=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_convolution_of_resnet50_is_fused_on_tensor_cores(harness, layout):
    model = pytest.importorskip("transformers").AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model = model.eval().to(harness.place, torch.float16, memory_format=layout)
    x = torch.randn(1, 3, 224, 224).to(dtype=torch.float16, memory_format=layout)
    (schedule,) = schedules(harness.compile(model), x)

    def has(launch, word):
        return any(re.fullmatch(rf"(.*\.)?{word}(_\d+)?", stage) for stage in launch["stages"])

    launches = schedule.report()
    convolutions = [launch for launch in launches if has(launch, "convolution")]
    assert len(convolutions) == 53
    assert all(any("float16 tensor cores" in note for note in launch["notes"]) for launch in convolutions)
    for word, count in [("batch_norm", 53), ("relu", 49), ("add", 16)]:
        assert sum(has(launch, word) for launch in convolutions) == count
