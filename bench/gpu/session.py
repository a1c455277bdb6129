"""The process that holds the device, and runs one job at a time."""

from __future__ import annotations

import contextlib
import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any

import attrs
import torch

from bench.gpu.device import Cuda, Device
from bench.gpu.models import ModelCase
from bench.gpu.operators import CopyCase, OperatorCase
from bench.gpu.timing import Effort, measure
from bench.gpu.training import TrainingCase
from bench.report.results import Copy, Job, Model, Result
from bench.report.tables import one_line
from lightsched.runtime.compiler import nvrtc_version
from lightsched.target.gpus import as_target


class Session:
    def __init__(self, target: str, make_device: Callable[[], Device] = Cuda, effort: Effort | None = None) -> None:
        self._target, self._device, self._effort = target, make_device(), effort or Effort()
        self._loaded: tuple[object, OperatorCase | ModelCase | TrainingCase | CopyCase] | None = None

    def __call__(self, job: Job | None) -> Any:
        """A job's result, and whether this process can take another. With no job, what the results were taken on."""
        if job is None:
            return self._describe()
        try:
            with torch.no_grad():
                result = self._best(job)
        except Exception as error:
            result = Result("failed", one_line(error))
        return result, self._device.is_usable()

    def _best(self, job: Job) -> Result:
        """The quickest of a contender's entries. One that cannot run is passed over, but not one that is wrong."""
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()  # workloads share their Python code, and would count as its recompilations
        case, effort, results = self._case(job), self._effort, []
        if isinstance(job.case, Model):  # its weights and activations sweep the L2, however small its input is
            effort = attrs.evolve(effort, most_sets=2, least_calls=2)
        for entry in case.entries(job.contender, job.choice):
            try:
                results.append(measure(self._device, entry, case.inputs, effort))
            except Exception as error:
                results.append(Result("failed", one_line(error)))
                if not self._device.is_usable():
                    break
        order = ("wrong", "ok", "failed")
        return min(results, key=lambda r: (order.index(r.status), r.microseconds or 0), default=Result("none"))

    def _case(self, job: Job) -> OperatorCase | ModelCase | TrainingCase | CopyCase:
        if self._loaded is None or self._loaded[0] != job.case:
            self._loaded = None  # frees the last case's memory first
            torch.manual_seed(0)  # every contender gets the same inputs, whenever its turn comes
            if isinstance(job.case, Copy):
                self._loaded = job.case, CopyCase(self._device)
            elif isinstance(job.case, Model):
                kind = TrainingCase if job.case.trains else ModelCase
                self._loaded = job.case, kind(job.case, self._device, self._target)
            else:
                self._loaded = job.case, OperatorCase(job.case, self._device, self._target)
        return self._loaded[1]

    def _describe(self) -> dict[str, Any]:
        versions = {"NVRTC": ".".join(map(str, nvrtc_version())), "torch": str(torch.__version__)}
        for package in ("triton", "transformers"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        device = self._device
        arch = as_target(self._target).arch
        return {"gpu": device.name, "l2_bytes": device.l2_bytes, "target": arch, "versions": versions}
