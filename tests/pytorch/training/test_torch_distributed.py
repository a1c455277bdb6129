"""DDP, FSDP2 and tensor parallelism on two processes. Their products are ours and their collectives PyTorch's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tensor"])
def test_two_processes_train_as_one_does(tmp_path, kind):
    script = Path(__file__).with_name("one_rank.py")
    paths = os.pathsep.join([str(script.parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                command = [sys.executable, script, kind, str(rank), tmp_path / "store"]
                ranks.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        codes = [process.wait(600) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
