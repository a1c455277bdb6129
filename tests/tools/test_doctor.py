import functools

import pytest
from runtime.cuda_stand_in import A100, H100, Machine
from tools import real_sizes, troubled_gpu
from tools.kernel_forms import forms_of

import lightsched as ls
from lightsched import cli
from lightsched.runtime import compiler
from lightsched.target.gpus import as_target
from lightsched.tools import doctor
from lightsched.tools.specimens import ELEMENTWISE, SPECIMENS, specimens_for
from lightsched.tools.worker import Worker, WorkerError

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def forms_in(schedule, dims=None):
    launches = (each for function in schedule.functions for each in function.launches)
    return {form for each in launches if dims is None or each.runs_at(dims) for form in forms_of(each.launch)}


@pytest.mark.parametrize(
    ("functions", "gpu"),
    [
        (real_sizes.common, "h100"),
        *(slow(real_sizes.common, gpu) for gpu in ("t4", "a100", "a10g", "rtx4090", "h100-pcie", "b200")),
        *(slow(real_sizes.swept, gpu) for gpu in ("t4", "a100", "h100", "b200")),
    ],
)
def test_every_form_that_real_sizes_choose_has_a_specimen(functions, gpu):
    target = as_target(gpu)
    chosen = {form for module in functions() for form in forms_in(ls.apply_default_schedule(module, target))}
    shown = {form for each in specimens_for(target) for form in forms_in(each.schedule(target), each.dims)}
    assert not chosen - shown, f"add an entry to SPECIMENS for each of {sorted(chosen - shown)}"
    assert not target.has("wgmma") or "matmul in gemm/wgmma.cuh: cooperative clusters of 2 x 1" in chosen


def test_a_title_names_one_specimen():
    assert len({each.title for each in SPECIMENS}) == len(SPECIMENS)


class InThisProcess:
    """In the place of a Worker, whose start takes seconds."""

    def __init__(self, make):
        self._handle = make()

    def __call__(self, *arguments, seconds):
        try:
            return self._handle(*arguments)
        except RuntimeError as error:
            raise WorkerError(str(error)) from None

    def stop(self):
        pass


@pytest.fixture
def examine(monkeypatch, capsys):
    """Runs the command on a stand-in GPU, or none, with the first specimen and those named."""

    def run(gpu, *titles, options=(), **troubles):
        class TroubledWorker(Worker):
            def __init__(self, make):
                super().__init__(functools.partial(troubled_gpu.caller, gpu, troubles))

            def __call__(self, trial, seconds):
                hangs = any(troubles.get(word) == "hang" for word in getattr(trial, "args", ())[:1])
                return super().__call__(trial, seconds=min(seconds, 1) if hangs else 10 * seconds)

        Machine([gpu] if gpu else []).install(monkeypatch)
        chosen = [ELEMENTWISE, *(each for each in SPECIMENS if each.title in titles)]
        monkeypatch.setattr(doctor, "specimens_for", lambda target: chosen)
        monkeypatch.setattr(doctor, "Worker", TroubledWorker if troubles else InThisProcess)
        return cli.main(["doctor", *options]), capsys.readouterr().out

    return run


def test_with_no_gpu_it_takes_the_simulator(examine):
    status, output = examine(None, "matrix times vector")
    assert status == 0 and "No GPU can be used" in output and "on the simulator" in output and "GEMV" in output
    assert examine(None, options=["--device", "gpu"])[0] == 1


def test_it_tries_hoppers_features_on_a_hopper(examine):
    status, output = examine(H100, "wgmma, ping-pong, multicast of A")
    assert status == 0 and "H100" in output and "with a cluster launch" in output
    assert "ok      tensor map of less than 128 KiB" in output and "ok      wgmma, ping-pong, multicast of A" in output


def test_a_form_that_is_wrong_on_a_blackwell_names_the_target_to_use_instead(examine):
    status, output = examine(H100 | {"major": 10, "minor": 3}, "tcgen05, swapped", matmul="nothing")
    assert status == 1 and output.endswith("1 failed.\n") and "ok      cluster launch" in output
    assert "FAILED  tcgen05, swapped" in output and "Schedule for target='sm_103'," in output


def test_a_hang_a_fault_or_wrong_values_cost_one_trial_each(examine):
    titles = "transpose", "pooling", "sums of rows of 8", "matrix times vector"
    status, output = examine(A100, *titles, transpose="hang", window="fault", gemv="nothing")
    assert status == 1 and output.endswith("3 failed.\n")
    assert "FAILED  transpose: no end after 1 s" in output
    assert "FAILED  pooling: CUDA_ERROR_ILLEGAL_ADDRESS" in output
    assert "ok      sums of rows of 8" in output
    assert "FAILED  matrix times vector: 14 of 14 values differ" in output
    assert "ok      strided views" in output and "ok      graph replay" in output


def test_it_says_what_to_do_when_no_cubin_loads(examine, monkeypatch):
    def refuse(machine, cubin):
        raise RuntimeError("CUDA_ERROR_INVALID_IMAGE")

    monkeypatch.setattr(Machine, "load", refuse)
    status, output = examine(A100)
    assert status == 1 and "FAILED  a cubin loads and runs: CUDA_ERROR_INVALID_IMAGE" in output
    assert "pip install 'nvidia-cuda-nvrtc" in output and f"NVRTC       {compiler.nvrtc_version()[0]}." in output


@pytest.mark.parametrize(("gpu", "advice"), [(A100, "==13.0.*"), (H100, ">=13.3,<14")], ids=["a100", "h100"])
@pytest.mark.parametrize("version", [(13, 2), (13, 3)])
def test_for_wgmma_it_advises_an_nvrtc_that_keeps_operands_intact(examine, monkeypatch, gpu, advice, version):
    def fail(self, trial, seconds):
        raise WorkerError("broken")

    monkeypatch.setattr(compiler, "nvrtc_version", lambda: version)
    monkeypatch.setattr(InThisProcess, "__call__", fail)
    _, output = examine(gpu)
    assert f"try: pip install 'nvidia-cuda-nvrtc{advice}'" in output and ("==13.0" in output) == (gpu is A100)
    assert ("can overwrite registers" in output) == (gpu is H100 and version < (13, 3))


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["t4", "a100", "h100", "b200"])
def test_every_specimen_is_right_on_the_simulator(gpu, capsys):
    assert cli.main(["doctor", "--target", gpu, "--device", "sim"]) == 0
    output = capsys.readouterr().out
    assert all(f"ok      {each.title}" in output for each in specimens_for(as_target(gpu)))
