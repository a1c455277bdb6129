"""A long pass leaves the cycle collector as the user had it, and maps no stack for its calls."""

import gc
import os
import threading

import pytest

import lightsched as ls
from lightsched import interpreter, te
from lightsched.rules import DEFAULT_RULES


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_rests_during_planning_and_is_as_before_after_an_error(is_on):
    seen = []

    def failing(group, target):
        ls.apply_default_schedule(te.function([x, x * 2]), "sm_80")
        seen.append(gc.isenabled())
        raise KeyboardInterrupt

    x = te.placeholder(4)
    try:
        gc.enable() if is_on else gc.disable()
        with pytest.raises(KeyboardInterrupt):
            ls.apply_default_schedule(te.function([x, x + 1]), "sm_80", rules=[failing, *DEFAULT_RULES])
        assert (seen, gc.isenabled()) == ([False], is_on)
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_another_threads_pause_ends_in_a_child_and_in_a_call_that_outlasts_it():
    together = threading.Barrier(2, timeout=60)

    @interpreter.long_pass
    def work():
        together.wait()
        together.wait()

    (thread := threading.Thread(target=work, daemon=True)).start()
    together.wait()
    if not (child := os.fork()):
        os._exit(not gc.isenabled())
    interpreter.long_pass(lambda: (together.wait(), thread.join()))()
    assert gc.isenabled() and os.waitpid(child, 0)[1] == 0


def test_calls_in_a_pass_touch_no_new_memory_at_any_depth():
    resource = pytest.importorskip("resource")
    calls = 500

    def faults_at(depth):
        if depth:
            return faults_at(depth - 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(calls):
            (lambda: None)()
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert max(map(interpreter.long_pass(faults_at), range(400))) < calls // 2
