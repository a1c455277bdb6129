"""Turn TVMScript into CUDA with TVM's DLight: one line of JSON in, one out.

This runs as a script in whichever Python has TVM, so it imports nothing of lightsched.
"""

from __future__ import annotations

import functools
import gc
import json
import os
import re
import sys
import time
from typing import Any

_IMPORT = re.compile(r"^(import|from) .*$", re.MULTILINE)  # TVM's parser takes none


def to_cuda(script: str, arch: str) -> dict[str, Any]:
    import tvm
    from tvm.s_tir import dlight

    parsed = tvm.script.from_source(_IMPORT.sub("", script))
    if not isinstance(parsed, tvm.IRModule):
        parsed = tvm.IRModule({"main": parsed.with_attr("global_symbol", "main")})
    limits = {"max_shared_memory_per_block": 49152, "max_threads_per_block": 1024, "thread_warp_size": 32}
    target = tvm.target.Target({"kind": "cuda", "arch": arch, **limits})
    rules = [getattr(dlight.gpu, rule)() for rule in ("Matmul", "GEMV", "Reduction", "GeneralReduction", "Fallback")]
    gc.collect()
    wall, cpu = time.perf_counter(), time.process_time()
    with target:
        scheduled = dlight.ApplyDefaultSchedule(*rules)(parsed)
    source = tvm.compile(scheduled, target=target).mod.imports[0].inspect_source("cuda")
    return {"source": source, "wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path = [folder for folder in sys.path if folder != here]  # our modules could hide those that TVM imports
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"  # stop at the CUDA text, and ask for no GPU
    reply = functools.partial(print, file=os.fdopen(os.dup(1), "w"), flush=True)
    os.dup2(2, 1)  # whatever TVM prints stays out of the replies
    try:
        import tvm
    except ImportError as error:
        reply(json.dumps({"error": f"{sys.executable} cannot import TVM: {error}"}))
        return
    reply(json.dumps({"version": tvm.__version__}))
    for line in sys.stdin:
        try:
            reply(json.dumps(to_cuda(**json.loads(line))))
        except Exception as error:
            reply(json.dumps({"error": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"}))


if __name__ == "__main__":
    main()
