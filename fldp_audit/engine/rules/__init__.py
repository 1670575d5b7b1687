"""Quick ways to do torch's common functions for all records at once.

A rule gets the `Lockstep`, the function and the model's arguments. It works on the values behind the
stand-ins, whose first axis is the record, and must never let one record's values reach another's. It
raises `NoRule` for what it does not cover, which is then done more slowly.
"""

from fldp_audit.engine.rules import (
    attention,
    convolution,
    dropout,
    linear,
    lookups,
    normalisation,
    pointwise,
    recurrent,
    shapes,
)

_MODULES = (
    attention,
    convolution,
    dropout,
    linear,
    lookups,
    normalisation,
    pointwise,
    recurrent,
    shapes,
)
RULES = {function: rule for module in _MODULES for function, rule in module.rules.items()}
