"""The plans of calls that are submitted task by task, and so cannot use a recorded graph.

Those are calls on handles, with `out`, beside a GPU, or under a policy other than the default.
Planning a small one takes over half as long as all the rest of its submission.
"""

import math

from startile._ops.memo import Memos
from startile.codelets.options.attention import Options
from startile.codelets.tiling.costs import Form
from startile.codelets.tiling.coverage import Mask
from startile.codelets.tiling.late import LatePlan
from startile.codelets.tiling.plan import Plan
from startile.codelets.tiling.resources import Resources
from startile.runtime import Runtime

_plans: Memos[Plan] = Memos(4 << 20)


def plan_for(
    runtime: Runtime, options: Options, form: Form, resources: Resources, mask: Mask | None
) -> Plan:
    """A brief call ignores its mask, since looking at it would take longer than pruning saves."""
    takes_all_keys = form is Form.FUSED and not options.tile and resources.task_bytes == math.inf
    kind = LatePlan if options.late_band and takes_all_keys else Plan
    unpruned = _plans[runtime].get((options, form, resources)) or kind(options, form, resources)
    return unpruned if mask is None or unpruned.is_brief else Plan(options, form, resources, mask)


def keep_plan(runtime: Runtime, plan: Plan) -> None:
    """Keep a plan whose tasks have been submitted, if it can serve later calls."""
    known, key = _plans[runtime], (plan.options, plan.form, plan.resources)
    if (
        type(plan) in (Plan, LatePlan)
        and key not in known
        and (nbytes := plan.kept_bytes) is not None
    ):
        known.keep(key, plan, nbytes)
