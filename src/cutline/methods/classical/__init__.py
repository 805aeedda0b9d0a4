"""Retrieval, templates, phrases and n-gram language models."""
