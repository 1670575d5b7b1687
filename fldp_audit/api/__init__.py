"""The Python interface. The commands are thin layers over these functions."""

from fldp_audit.api.runs import Preview, Run, audit, check, load_model, run, train

__all__ = ["Preview", "Run", "audit", "check", "load_model", "run", "train"]
