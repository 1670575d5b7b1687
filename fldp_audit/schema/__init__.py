"""What is public about the data. It is agreed before any row is used, and holds no row."""

from fldp_audit.schema.codes import Codes, ColumnCode
from fldp_audit.schema.schema import ClientShape, Schema
from fldp_audit.schema.tasks import Classification, Task

__all__ = ["Classification", "ClientShape", "Codes", "ColumnCode", "Schema", "Task"]
