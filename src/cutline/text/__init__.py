"""Tokenizers, vocabularies and sentence splitting."""
