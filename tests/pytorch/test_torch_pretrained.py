"""The examples with pretrained models, against eager PyTorch."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kernel_cases import choices_of

from lightsched.pytorch import schedules
from lightsched.rules.matmul.choices import Gemm

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("example", ["resnet50.py", "distilbert.py"])
def test_example_agrees_with_eager(harness, example, dtype):
    pytest.importorskip("transformers")
    subprocess.run([sys.executable, EXAMPLES / example, "--dtype", dtype, "--device", harness.device], check=True)


def test_a_saved_resnet50_classifies_a_picture_without_pytorch(device, tmp_path):
    def example(step, **environment):
        command = [sys.executable, EXAMPLES / "saved_resnet50.py", step, tmp_path / "model", "--device", device]
        return subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True)

    model = pytest.importorskip("transformers").AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    pixels = torch.from_numpy(runpy.run_path(EXAMPLES / "pictures.py")["pixels_of"](None))
    best = model.eval()(pixels.permute(2, 0, 1)[None].float()).logits[0].topk(3)
    example("save")
    (tmp_path / "torch.py").write_text("raise ImportError")
    lines = [line.split(maxsplit=1) for line in example("classify", PYTHONPATH=str(tmp_path)).stdout.splitlines()]
    assert [label for _, label in lines] == [model.config.id2label[index] for index in best.indices.tolist()]
    assert [float(logit) for logit, _ in lines] == pytest.approx(best.values.tolist(), abs=0.1)


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_convolution_of_resnet50_is_fused_on_tensor_cores(harness, layout, batch):
    model = pytest.importorskip("transformers").AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model = model.eval().to("meta", torch.float16, memory_format=layout)  # only the shapes matter
    x = torch.empty(batch, 3, 224, 224, dtype=torch.float16, device="meta", memory_format=layout)
    (schedule,) = schedules(harness.compile(model), x)

    def has(launch, word):
        return any(re.fullmatch(rf"(.*\.)?{word}(_\d+)?", stage) for stage in launch["stages"])

    # The launch that finishes a split has the epilogue.
    working = [launch for launch in schedule.report() if has(launch, "convolution")]
    launches = list({next(s for s in launch["stages"] if "convolution" in s): launch for launch in working}.values())
    assert len(launches) == 53 and {launch["rule"] for launch in working} == {"Matmul"}
    assert {gemm.atom.name for gemm in choices_of(schedule, Gemm)} == {"float16"}
    for word, count in [("batch_norm", 53), ("relu", 49), ("add", 16)]:
        assert sum(has(launch, word) for launch in launches) == count


def test_a_frozen_channels_first_resnet50_repacks_only_its_picture(harness):
    model = pytest.importorskip("transformers").AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model, x = model.eval().to(harness.place, torch.float16), torch.zeros(1, 3, 224, 224, dtype=torch.float16)
    (schedule,) = schedules(harness.compile(model, freeze=True), x)
    assert [number for number, launch in enumerate(schedule.report()) if not launch["stages"]] == [0]
