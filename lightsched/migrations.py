"""All that lets the stored files of earlier releases open. Nothing is ever written in an earlier format.

A description of version 1 needs no step: it lacks only keys that may be left out. Nor does a `Target` without today's
fields, which take their defaults.
"""

import sys

from lightsched import target

sys.modules["lightsched.schedule.target"] = target  # the module that a Target pickled by the first release names
