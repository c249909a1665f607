"""Checks the library's invariants on any block: ``print(check_block(factory))``."""

from td_core.testing.report import Report
from td_core.testing.suite import CHECKS, check_block

__all__ = ["CHECKS", "Report", "check_block"]
