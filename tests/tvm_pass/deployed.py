"""What a user's program does with an exported library. It runs in the process that has the stand-in driver."""

import contextlib
import ctypes
import sys

from tvm_pass.stand_in_driver import Driver

from lightsched.runtime.compiler import compile_source


class Machine:
    """Runs a function of this file on a library, and returns its result with what the driver saw."""

    def __init__(self, folder):
        self._driver = Driver(folder)
        import tvm  # only now, since it looks for the driver as it is imported

        tvm.register_global_func("tvm_callback_cuda_compile", _tvm_source_to_ptx, override=True)
        self._tvm = tvm

    def __call__(self, program, path, ptx_by_cubin, *arguments):
        driver, tvm = self._driver, self._tvm
        driver.ptx_by_cubin, driver.events, driver.faults = ptx_by_cubin, [], []
        try:
            result = program(tvm, tvm.runtime.load_module(path), tvm.cuda(0), *arguments)
        except Exception as error:
            raise RuntimeError("\n".join([repr(error), *driver.faults])) from None
        assert not driver.faults and "lightsched.tvm" not in sys.modules
        return result, driver.events


def _tvm_source_to_ptx(source):
    """TVM's float32 kernels need nothing from the toolkit's headers but these."""
    prelude = "typedef long long int64_t; typedef unsigned uint;\n#define CUDART_INF_F __int_as_float(0x7f800000)\n"
    return compile_source(prelude + source[source.index('extern "C"') :], "sm_80").ptx.encode() + b"\0"


def _on(tvm, device, arguments):
    return [tvm.runtime.tensor(each, device) if hasattr(each, "shape") else each for each in arguments]


def call_relax(tvm, library, device, calls):
    """Each call is a name and arguments. An array that is passed again is the same tensor."""
    machine, tensors, results = tvm.relax.VirtualMachine(library, device), {}, []
    for name, *arguments in calls:
        for each in arguments:
            if id(each) not in tensors:
                (tensors[id(each)],) = _on(tvm, device, [each])
        result = machine[name](*(tensors[id(each)] for each in arguments))
        results.append(result.numpy() if hasattr(result, "numpy") else [each.numpy() for each in result])
    return results


def call_prim_func(tvm, library, device, name, arguments, skip=0):
    """Returns the arrays afterwards. With `skip`, each is a flat one whose first elements are not passed."""
    tensors = _on(tvm, device, arguments)
    passed = [
        tensor._create_view((array.size - skip,), tensor.dtype, skip * array.itemsize)
        if skip and hasattr(array, "shape")
        else tensor
        for tensor, array in zip(tensors, arguments, strict=True)
    ]
    (library[name] if name else library)(*passed)
    return [tensor.numpy() for tensor in tensors if hasattr(tensor, "numpy")]


def call_on_views(tvm, library, device, name, array, spans):
    """Passes parts of one flat array, each a start and a length, and returns it afterwards."""
    (tensor,) = _on(tvm, device, [array])
    library[name](*(tensor._create_view((n,), tensor.dtype, start * array.itemsize) for start, n in spans))
    return tensor.numpy()


def call_from_cpp(tvm, _, device, caller, path, *arrays):
    """`caller` loads the library at `path` itself, and is given the arrays' addresses on the GPU."""
    tensors = _on(tvm, device, arrays)
    ctypes.CDLL(caller).call(path.encode(), *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors))
    return [tensor.numpy() for tensor in tensors]


def generate(tvm, library, device, steps, weights):
    """The scores for each step's tokens, and then the keys and values that they leave in the cache."""
    import numpy as np
    from tvm_ffi import Shape

    builtin = lambda name: tvm.get_global_func(f"vm.builtin.{name}")  # noqa: E731
    with _decode_attention_on_cpu(tvm):
        machine = tvm.relax.VirtualMachine(library, device)
        cache = machine["create_cache"](Shape([32]))
    builtin("kv_state_add_sequence")(cache, 0)
    weights, scores, count = _on(tvm, device, weights), [], sum(tokens.size for tokens in steps)
    for tokens in steps:
        builtin("kv_state_begin_forward")(cache, Shape([0]), Shape([tokens.size]))
        name = "decode" if tokens.size == 1 else "prefill"
        scores.append(machine[name](*_on(tvm, device, [tokens]), cache, *weights).numpy())
        builtin("kv_state_end_forward")(cache)
    keys, values = _on(tvm, device, np.zeros((2, 1, count, 1, 64), "float32"))
    builtin("attention_kv_cache_debug_get_kv")(cache, 0, 0, count, keys, values)
    return *scores, keys.numpy(), values.numpy()


@contextlib.contextmanager
def _decode_attention_on_cpu(tvm):
    """A cache made meanwhile takes TVM's CPU kernel for one token's attention, as its GPU kernel has a race."""
    from tvm.relax.frontend.nn.llm._decode_kernels import _attention_decode_cpu

    kernel = tvm.compile(_attention_decode_cpu(1, 2, 64, "float32", False, {}), "llvm").jit()
    name, decode_position, outputs = "vm.builtin.paged_attention_kv_cache_create", 17, (7, 8)
    create = tvm.get_global_func(name)

    def attend(*arguments):
        copies = [each.copyto(tvm.cpu()) if hasattr(each, "shape") else each for each in arguments]
        kernel(*copies)
        for position in outputs:
            copies[position].copyto(arguments[position])

    def create_with_it(*arguments):
        return create(*arguments[:decode_position], ["tirx", attend], *arguments[decode_position + 1 :])

    tvm.register_global_func(name, create_with_it, override=True)
    try:
        yield
    finally:
        tvm.register_global_func(name, create, override=True)
