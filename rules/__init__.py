"""The scheduling rules: what to do with a group of stages. No CUDA text lives here."""

from lightsched.rules.fallback import Fallback
from lightsched.schedule.plan import Decline, Launch, Plan

DEFAULT_RULES = (Fallback(),)

__all__ = ["DEFAULT_RULES", "Decline", "Fallback", "Launch", "Plan"]
