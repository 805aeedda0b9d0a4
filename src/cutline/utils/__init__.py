"""Utilities that are not specific to captioning."""
