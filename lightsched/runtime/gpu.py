"""Running a function on a GPU.

A call's shapes, strides and types are checked and planned the first time that they are seen. After
that, a call looks up its plan, checks addresses, and launches. That path is timed by
bench/static/call_overhead.py, so think twice before adding to `run` or `_launch`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.runtime import host, loading, overlap, strided
from lightsched.runtime.call import CallPlan
from lightsched.runtime.constants import Constants
from lightsched.runtime.libraries import CuPyLibrary, Layout, Library, TorchLibrary, stream_pointer
from lightsched.runtime.program import Program
from lightsched.runtime.signature import Parameter

MAX_REMEMBERED_CALLS = 4096
# A kernel's function, its grid and block, where its arguments lie among a call's values, and its shared bytes.
ReadyLaunch = tuple[Any, tuple[int], tuple[int], Sequence[int], int]


@attrs.frozen(kw_only=True)
class Prepared:
    """What calls have in common when their arrays differ only in address. Positions are those of buffers."""

    plan: CallPlan
    ordinal: int
    library: Library
    layouts: Sequence[Layout | None]  # None for an output that we allocate
    allocations: Sequence[tuple[int, tuple[int, ...], str]]  # position, shape and type of those outputs
    strided: frozenset[int]
    close_calls: list[tuple[int, int, int, int]]  # two arrays may overlap if their addresses differ by low to high
    launches: list[ReadyLaunch]
    first_copies: list[tuple[int, ...]]  # launch, input and output: it is skipped if the two are one memory
    overlap_verdicts: dict[tuple[Any, ...], frozenset[int]] = attrs.Factory(dict)  # by addresses
    copies: dict[tuple[int, int], tuple[Any, ...]] = attrs.Factory(dict)  # by position and address modulo 16


def _launch_kernels(launches: Sequence[ReadyLaunch], values: Sequence[Any], stream: Any) -> None:
    for function, grid, block, slots, shared_bytes in launches:
        function(grid, block, tuple([values[slot] for slot in slots]), shared_mem=shared_bytes, stream=stream)


def common_place(names: Sequence[str], arrays: Sequence[Any]) -> int | None:
    """The GPU that holds all the arrays, or None if the host does."""
    places = {host.place_of(n, array): n for n, array in zip(names, arrays, strict=True) if array is not None}
    if len(places) > 1:
        where = (f"{name!r} is on {'the host' if at is None else f'GPU {at}'}" for at, name in places.items())
        raise Error(f"the arrays of a call must be on one device, but {' and '.join(where)}")
    return next(iter(places), None)


class GpuRunner:
    def __init__(self, program: Program, constants: Constants) -> None:
        self.program, (self.routine,) = program, program.functions
        self.signature = self.routine.signature(constants.arrays)
        self._constants = constants
        self._held: dict[int, dict[int, Any]] = {}  # on each GPU, the arrays of the buffers that last
        self._held_addresses: dict[int, list[int]] = {}  # of the constant and derived buffers, on each GPU
        self.context = loading.context()
        self._parameters: tuple[Parameter, ...] = self.signature.arrays + self.signature.outputs
        self._names = [parameter.name for parameter in self._parameters]
        self._first_output = len(self.signature.arrays)
        self._current_gpu = self.context.cupy.cuda.runtime.getDevice
        self._inspectors: dict[type, Any] = {}
        self._prepared: dict[tuple[Any, ...], Prepared] = {}

    def takes(self, arrays: list[Any]) -> bool:
        """Whether these arrays are on a GPU. The first speaks for all; `run` refuses a mixture."""
        if arrays[0] is not None and type(arrays[0]) in self._inspectors:
            return bool(getattr(arrays[0], "is_cuda", True))
        return common_place(self._names, arrays) is not None

    def run(self, arrays: list[Any], scalars: Sequence[Any], dims: dict[str, int], stream: Any) -> list[Any]:
        """`arrays` holds the inputs and then the outputs, with None for each output to allocate."""
        addresses: list[Any] = []
        key: list[Any] = [*dims.items()]
        for array in arrays:
            if array is None:
                address = traits = None
            elif inspect := self._inspectors.get(type(array)):
                try:
                    address, traits = inspect(array)
                except RuntimeError:  # a tensor with no storage, which has a better message
                    common_place(self._names, arrays)
                    raise
            else:
                return self._run_unfamiliar(arrays, scalars, dims, stream)
            addresses.append(address)
            key.append(traits)
        prepared = self._prepared.get(frozen := tuple(key))
        if prepared is None:
            if len(self._prepared) >= MAX_REMEMBERED_CALLS:
                self._prepared.clear()
            prepared = self._prepared[frozen] = self._prepare(arrays, dims)
        ordinal, library = prepared.ordinal, prepared.library
        if self._current_gpu() != ordinal:
            with self.context.on_gpu(ordinal), self._on_stream(library, stream, ordinal):
                return self._launch(prepared, arrays, addresses, scalars)
        if stream is None:
            return self._launch(prepared, arrays, addresses, scalars)
        with self._on_stream(library, stream, ordinal):
            return self._launch(prepared, arrays, addresses, scalars)

    def run_host(self, plan: CallPlan, inputs: Sequence[Any], scalars: Sequence[Any], stream: Any) -> list[Any]:
        """Copy NumPy arrays to the current GPU, run, and wait for the outputs."""
        cupy, library, ordinal = self.context.cupy, self.context.cupy_library, self._current_gpu()
        with self._on_stream(library, stream, ordinal):
            current = library.current_stream(ordinal)
            if current.ptr > 1 and current.is_capturing():
                raise Error("a call on host arrays waits for its results, so it cannot be captured in a graph")
            prepared = self._prepare_launches(plan, ordinal, library)
            uploaded = [cupy.asarray(host.as_bytes(array)) for array in inputs]
            outputs = range(self._first_output, len(self._parameters))
            allocations = [(position, (plan.nbytes[position],), "uint8") for position in outputs]
            addresses = [array.data.ptr for array in uploaded] + [0] * len(outputs)
            prepared = attrs.evolve(prepared, allocations=allocations)
            results = self._launch(prepared, uploaded + [None] * len(outputs), addresses, scalars)
            return [
                result.get().view(dtypes.to_numpy(self._parameters[position].dtype)).reshape(plan.shapes[position])
                for position, result in zip(outputs, results, strict=True)
            ]

    def _launch(self, prepared: Prepared, arrays: list[Any], addresses: list[Any], scalars: Sequence[Any]) -> list[Any]:
        plan, library, ordinal = prepared.plan, prepared.library, prepared.ordinal
        staged = self._staged(prepared, addresses)
        for position, shape, dtype in prepared.allocations:
            arrays[position], addresses[position] = library.empty(shape, dtype, ordinal)

        stream = library.current_stream(ordinal)
        scratch, copies_out = [], []
        for position in staged:
            dense, address = library.empty((plan.nbytes[position],), "uint8", ordinal)
            scratch.append(dense)
            if position < self._first_output:
                self._copy(prepared, position, addresses[position], address, stream)
            else:
                copies_out.append((position, addresses[position], address))
            addresses[position] = address
        if self.signature.constants:
            addresses += self._held_addresses.get(ordinal) or self._set_up(ordinal, stream)
        base = 0
        if plan.offsets:
            workspace, base = library.empty((plan.workspace_bytes,), "uint8", ordinal)
            scratch.append(workspace)
        self._enqueue(prepared, addresses, base, scalars, stream)
        for position, view_address, dense_address in copies_out:
            self._copy(prepared, position, view_address, dense_address, stream)
        if scratch:
            library.release(scratch, stream)
        return arrays[self._first_output :]

    def _staged(self, prepared: Prepared, addresses: list[Any]) -> frozenset[int]:
        """The arrays that kernels cannot use where they lie."""
        staged = prepared.strided
        for first, second, low, high in prepared.close_calls:
            if low < addresses[first] - addresses[second] < high:
                staged |= self._snapshots(prepared, tuple(addresses))
                break
        for position, address in enumerate(addresses):
            if address and address & 15 and prepared.plan.nbytes[position]:
                staged |= {position}
        return staged

    def _enqueue(
        self, prepared: Prepared, addresses: list[int], workspace: int, scalars: Sequence[Any], stream: Any
    ) -> None:
        """The launches alone, on dense and aligned memory."""
        for offset in prepared.plan.offsets:
            addresses.append(workspace + offset)
        values = prepared.plan.values(addresses, scalars, self.context.encode_tensor_map)
        launches = prepared.launches
        if prepared.first_copies:
            skipped = {launch for launch, old, new in prepared.first_copies if addresses[old] == addresses[new]}
            launches = [launch for position, launch in enumerate(launches) if position not in skipped]
        _launch_kernels(launches, values, stream)

    def set_up_again(self) -> None:
        """Prepare changed constants in the memory that they have, since captured graphs hold its addresses."""
        for ordinal, lasting in list(self._held.items()):
            with self.context.on_gpu(ordinal):
                self._prepare_constants(lasting, ordinal, self.context.cupy_library.current_stream(ordinal))

    def _set_up(self, ordinal: int, stream: Any) -> list[int]:
        """Bring the constants to the current GPU and prepare them."""
        if stream.ptr > 1 and stream.is_capturing():
            raise Error(f"call {self.routine.name} once before capturing it, so that its constants are on the GPU")
        lasting: dict[int, Any] = {}
        addresses = self._prepare_constants(lasting, ordinal, stream)
        if self._held_addresses.setdefault(ordinal, addresses) is addresses:  # else another thread was quicker
            self._held[ordinal] = lasting
        return self._held_addresses[ordinal]

    def _prepare_constants(self, lasting: dict[int, Any], ordinal: int, stream: Any) -> list[int]:
        """Fill the buffers that calls read, and add them to `lasting`. It waits, since calls may use any stream."""
        cupy, library, plan = self.context.cupy, self.context.cupy_library, CallPlan.of_setup(self.routine)
        prepared = self._prepare_launches(plan, ordinal, library)
        held = set(self.routine.held)

        def memory(i: int) -> Any:
            if (array := self.routine.buffers[i]).role == "constant":
                return self._constants.on_gpu(array.name, ordinal, is_shared=i in held)
            return library.empty((plan.nbytes[i],), "uint8", ordinal)[0]

        # CuPy's own pool would keep what only the setup needs, out of PyTorch's reach.
        pool = cupy.cuda.MemoryPool()
        used = (
            i
            for i, array in enumerate(self.routine.buffers)
            if array.role in ("constant", "derived") and plan.nbytes[i]
        )
        with stream:
            lasting |= {i: memory(i) for i in held - lasting.keys()}
            with cupy.cuda.using_allocator(pool.malloc):
                arrays = lasting | {i: memory(i) for i in used if i not in held}
                workspace, base = library.empty((plan.workspace_bytes,), "uint8", ordinal)
        first_temporary = len(self.routine.buffers) - len(plan.offsets)
        addresses = [arrays[i].data.ptr if i in arrays else 0 for i in range(first_temporary)]
        self._enqueue(prepared, list(addresses), base, (), stream)
        stream.synchronize()
        del workspace, arrays
        pool.free_all_blocks()
        return addresses[len(self._parameters) :]

    def _copy(self, prepared: Prepared, position: int, view: int, dense: int, stream: Any) -> None:
        """Copy an input from its view to dense memory, or an output the other way."""
        is_input, key = position < self._first_output, (position, view % 16)
        if key not in prepared.copies:
            layout = prepared.layouts[position]
            assert layout is not None, "our own allocations are dense and aligned"
            sides = strided.dense_strides(layout.shape, layout.itemsize), layout.strides
            to_strides, from_strides = sides if is_input else sides[::-1]
            copy = strided.plan_copy(layout.shape, to_strides, from_strides, layout.itemsize, view % 16)
            kernels = self.context.load(prepared.ordinal, self.program.arch, {strided.KERNEL: copy.source})
            slots = range(2 + len(copy.arguments))
            launch = kernels[strided.KERNEL].function, (copy.blocks,), (strided.THREADS,), slots, 0
            prepared.copies[key] = [launch], copy.arguments
        launches, arguments = prepared.copies[key]
        to, source = (dense, view) if is_input else (view, dense)
        _launch_kernels(launches, (np.uint64(to), np.uint64(source), *arguments), stream)

    def _snapshots(self, prepared: Prepared, addresses: tuple[Any, ...]) -> frozenset[int]:
        """Refuse real overlaps. Return the inputs that are their own outputs, which kernels must read from a copy."""
        verdict = prepared.overlap_verdicts.get(addresses)
        if verdict is None:
            if len(prepared.overlap_verdicts) >= MAX_REMEMBERED_CALLS:
                prepared.overlap_verdicts.clear()
            verdict = prepared.overlap_verdicts[addresses] = self._check_overlaps(prepared, addresses)
        return verdict

    def _check_overlaps(self, prepared: Prepared, addresses: Sequence[Any]) -> frozenset[int]:
        inputs: dict[str, Any] = {}
        outputs: dict[str, Any] = {}
        for position, layout in enumerate(prepared.layouts):
            if layout:
                view = overlap.phantom(addresses[position], layout.shape, layout.strides, layout.itemsize)
                (inputs if position < self._first_output else outputs)[self._names[position]] = view
        overlap.check_outputs(inputs, outputs)
        return frozenset(
            self._names.index(name)
            for name, output in outputs.items()
            if name in inputs
            and name not in self.routine.in_place
            and output.size
            and inputs[name].ctypes.data == output.ctypes.data
        )

    def _on_stream(self, library: Library, stream: Any, ordinal: int) -> Any:
        if stream is None:
            return contextlib.nullcontext()
        return library.on_stream(stream_pointer(stream, ordinal), ordinal)

    def _library_for(self, arrays: Sequence[Any]) -> Library:
        return self.context.torch_library if any(map(host.is_torch, arrays)) else self.context.cupy_library

    def _run_unfamiliar(
        self, arrays: list[Any], scalars: Sequence[Any], dims: dict[str, int], stream: Any
    ) -> list[Any]:
        """Learn the types that are CuPy's or PyTorch's, and take any other array through DLPack."""
        cupy, ordinal = self.context.cupy, common_place(self._names, arrays)
        assert ordinal is not None
        for array in arrays:
            if host.is_torch(array) or isinstance(array, cupy.ndarray):
                self._inspectors[type(array)] = (TorchLibrary if host.is_torch(array) else CuPyLibrary).inspect
        foreign = [i for i, array in enumerate(arrays) if array is not None and type(array) not in self._inspectors]
        if not foreign:
            return self.run(arrays, scalars, dims, stream)
        library = self._library_for(arrays)
        # Both exchanges are ordered against CuPy's current stream, so that must be the stream of the call.
        with self.context.on_gpu(ordinal), self._on_stream(library, stream, ordinal), library.current_stream(ordinal):
            views = list(arrays)
            for i in foreign:
                try:
                    views[i] = cupy.from_dlpack(arrays[i])
                except (TypeError, ValueError, RuntimeError, BufferError) as error:
                    raise Error(f"{self._names[i]!r} cannot be read through DLPack: {error}") from None
            results = self.run(views, scalars, dims, None)
            leads = foreign[0] == next(i for i, array in enumerate(arrays) if array is not None)
            convert = getattr(host.namespace_of(arrays[foreign[0]]), "from_dlpack", None) if leads else None
            return [
                given if given is not None else convert(result) if convert else result
                for given, result in zip(arrays[self._first_output :], results, strict=True)
            ]

    def _prepare(self, arrays: list[Any], dims: dict[str, int]) -> Prepared:
        ordinal = common_place(self._names, arrays)
        assert ordinal is not None
        layouts: list[Layout | None] = []
        for position, (parameter, array) in enumerate(zip(self._parameters, arrays, strict=True)):
            if array is None:
                layouts.append(None)
                continue
            layout = (TorchLibrary if host.is_torch(array) else CuPyLibrary).layout(parameter.name, array)
            if host.is_torch(array) or layout.dtype != CuPyLibrary.type_for(parameter.dtype):
                self.signature.check_dtype(parameter, layout.dtype)
            if position >= self._first_output:
                overlap.check_distinct_elements(parameter.name, layout.shape, layout.strides, layout.itemsize)
            layouts.append(layout)
        shapes = [(p, layout.shape) for p, layout in zip(self._parameters, layouts, strict=True) if layout]
        plan = CallPlan(self.routine, self.signature.solve(shapes, dims))
        with self.context.on_gpu(ordinal):
            return self._prepare_launches(plan, ordinal, self._library_for(arrays), layouts)

    def _prepare_launches(
        self, plan: CallPlan, ordinal: int, library: Library, layouts: Sequence[Layout | None] = ()
    ) -> Prepared:
        # Every variant is loaded at once, so that no later size stalls a serving loop or a capture.
        kernels = self.context.load(ordinal, self.program.arch, self.program.kernels)
        gpu = self.context.describe_gpu(ordinal)
        launches: list[ReadyLaunch] = []
        for step in plan.steps:
            launch, kernel = step.launch, kernels[step.launch.kernel]
            if (needed := launch.shared_bytes + kernel.static_shared_bytes) > gpu.shared_per_block:
                raise Error(
                    f"GPU {ordinal} ({gpu.name}) cannot run this schedule for {self.program.arch}: "
                    f"{launch.kernel} needs {needed} bytes of shared memory and the GPU has {gpu.shared_per_block}; "
                    "build it with target='cuda'"
                )
            kernel.allow_shared(launch.shared_bytes)
            launches.append((kernel.function, (step.blocks,), (launch.threads,), step.slots, launch.shared_bytes))

        given = {i: (layout.shape, layout.strides, layout.itemsize) for i, layout in enumerate(layouts) if layout}
        extents = {i: overlap.extent(*geometry) for i, geometry in given.items()}
        pairs = ((output, other) for output in given for other in given if other < output >= self._first_output)
        return Prepared(
            plan=plan,
            ordinal=ordinal,
            library=library,
            layouts=layouts,
            allocations=[(i, plan.shapes[i], p.dtype) for i, p in enumerate(self._parameters) if i not in given],
            strided=frozenset(i for i, geometry in given.items() if not strided.is_dense(*geometry)),
            close_calls=[  # of a parameter with itself first, since one that is close ends the search
                (output, other, extents[other][0] - extents[output][1], extents[other][1] - extents[output][0])
                for output, other in sorted(pairs, key=lambda pair: self._names[pair[0]] != self._names[pair[1]])
            ],
            launches=launches,
            first_copies=[
                (position, *self.routine.buffers_named(step.launch.unless_in_place))
                for position, step in enumerate(plan.steps)
                if step.launch.unless_in_place
            ],
        )
