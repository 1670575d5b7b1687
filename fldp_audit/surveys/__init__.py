"""One question, asked with local noise and with a trusted curator's."""

from fldp_audit.surveys.conduct import Survey, survey

__all__ = ["Survey", "survey"]
