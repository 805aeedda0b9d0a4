"""Whole jobs built on a captioner."""
