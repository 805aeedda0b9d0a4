"""Decoders that attend to image regions."""
