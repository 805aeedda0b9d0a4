"""Blind human evaluation of captions: building a study, serving it, and reporting its results."""
