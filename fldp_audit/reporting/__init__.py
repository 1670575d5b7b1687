"""The report. The edition that may be published is made from `shared/` alone."""

from fldp_audit.reporting.rechecking import Recheck, recheck
from fldp_audit.reporting.report import Report, json_schema
from fldp_audit.reporting.writing import write_report

__all__ = ["Recheck", "Report", "json_schema", "recheck", "write_report"]
