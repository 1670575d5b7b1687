"""Reading records back from an update."""

from fldp_audit.attacks.reconstruction.domain import Domain
from fldp_audit.attacks.reconstruction.passive import reconstruct
from fldp_audit.attacks.reconstruction.problem import Guesses, Problem

__all__ = ["Domain", "Guesses", "Problem", "reconstruct"]
