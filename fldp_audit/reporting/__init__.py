"""The report: made from the shared part of run folders alone, and checkable without the data."""

from fldp_audit.reporting.rechecking import Recheck, recheck
from fldp_audit.reporting.report import Report, build_report, json_schema
from fldp_audit.reporting.writing import write_report

__all__ = ["Recheck", "Report", "build_report", "json_schema", "recheck", "write_report"]
