"""From a module to its schedule."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import attrs

from lightsched import interpreter
from lightsched.analysis.group import Group
from lightsched.analysis.normalise import normalise
from lightsched.errors import Error, warn
from lightsched.ir.function import Function, Module
from lightsched.plan import Rule
from lightsched.schedule.arranging import arranged, restated
from lightsched.schedule.assertions import assertions_of, carry, operands_of
from lightsched.schedule.chain import Chain, name_of
from lightsched.schedule.checks import check_arguments
from lightsched.schedule.constants import checked_names, fixed_buffers, split_launches, split_stages
from lightsched.schedule.explain import format_bytes
from lightsched.schedule.naming import SHARED_KERNELS, KernelTable
from lightsched.schedule.result import Schedule
from lightsched.schedule.scheduled import ScheduledFunction, ScheduledLaunch
from lightsched.schedule.sharing import share_launches
from lightsched.schedule.storage import share_versions, without_repeats
from lightsched.target import Target


def check_options(rules: Sequence[Rule], tf32: bool) -> None:
    if tf32 not in (True, False):
        raise Error(f"tf32= takes True or False, not {tf32!r}")
    if not isinstance(rules, Sequence) or not all(map(callable, rules)):
        raise Error(f"rules= takes a list of rules, such as [mine, *ls.rules.DEFAULT_RULES], not {rules!r}")


@interpreter.long_pass
def schedule_module(
    module: Module,
    target: Target,
    defaults: Sequence[Rule],
    *,
    function: str | None = None,
    rules: Sequence[Rule] | None = None,
    tf32: bool = False,
    constants: Iterable[str] | None = None,
) -> Schedule:
    """What `apply_default_schedule` does, once it has a Module and a Target. The last of `defaults` plans copies."""
    check_options(rules := defaults if rules is None else rules, tf32)
    if tf32:
        target = attrs.evolve(target, tf32=True)
    chain = [rule() if isinstance(rule, type) else rule for rule in rules]
    functions = module.functions if function is None else (module.function(function),)
    refused = {name: str(error) for name, error in module.refused.items() if function is None}
    for name, cause in refused.items():
        warn(f"{name!r} is left out: {cause}")
    # A name may be that of a TensorIR function's neighbour, so that one dict serves a whole module.
    names = checked_names(module.functions if functions[0] in module.functions else functions, constants)
    kernels = SHARED_KERNELS.get() or KernelTable()
    scheduled = (_schedule(each, {*names, *each.bound}, target, chain, defaults, kernels) for each in functions)
    return Schedule(target, tuple(scheduled), refused)


def _schedule(
    function: Function,
    names: Collection[str],
    target: Target,
    chain: Sequence[Rule],
    defaults: Sequence[Rule],
    kernels: KernelTable,
) -> ScheduledFunction:
    check_arguments(function)
    function = restated(function)
    given = fixed_buffers(function, names)
    stages = normalise(function)
    assertions = assertions_of(function, stages)
    stored = [buffer for buffer in operands_of(assertions) if buffer not in function.inputs]
    whole = Group.computing([*function.outputs, *stored], stages)
    ahead, call = split_stages(whole.stages, whole.outputs, given)
    constants = frozenset({*given, *ahead.outputs})
    groups: list[Group] = []
    plain, own_kinds = defaults[-1], {*map(type, defaults)}
    copier = Chain((plain,), target, constants)  # one for all copies, since each layer's cache has its own

    def launches_for(work: Group, planner: Chain = copier) -> list[ScheduledLaunch]:
        launches = []
        # A user's rule may go by names, and is asked about each group.
        are_ours = own_kinds.issuperset(map(type, planner.rules))
        for each in planner.run_repeats_once(work) if are_ours else planner.run(work):
            groups.append(each.group)
            for launch in each.plan.launches:
                stages = tuple(stage.name for stage in each.group.stages) if launch.stages is None else launch.stages
                kernel = kernels.kernel_for(launch, function, stages)
                launches.append(ScheduledLaunch(kernel, launch, launch.rule or each.rule, stages, each.declined))
        return launches

    parts = (arranged(function, part, target) for part in (ahead, call))
    planned = [each for part in parts for each in launches_for(part, Chain(chain, target, constants))]
    planned = without_repeats(planned)
    if assertions:
        _, repeated = split_launches(planned, function.outputs, given)
        planned = carry(assertions, function, groups, planned, repeated, kernels, name_of(plain))
    launches, in_place = share_versions(function, tuple(groups), planned, launches_for, name_of(plain))
    setup, each_call = split_launches(launches, function.outputs, given)
    each_call = share_launches(each_call, function, target, kernels)
    own_names = tuple(parameter.name for parameter in function.parameters if parameter.name in names)
    scheduled = ScheduledFunction(function, each_call, own_names, setup, in_place)
    # With symbolic sizes, only what even the smallest call needs is certain.
    smallest = dict.fromkeys(function.dims, 1)
    if target.memory_bytes and (needed := scheduled.workspace_bytes(smallest)) > target.memory_bytes:
        warn(
            f"'{function.name}' needs a workspace of {format_bytes(needed)}, and {target.name} has "
            f"{format_bytes(target.memory_bytes)} of memory; explain() shows what each launch writes"
        )
    return scheduled
