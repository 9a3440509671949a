"""`dl.report`: one page on what a run learned, and what went wrong."""

from dlcore.reporting.page import report

__all__ = ["report"]
