"""Frozen image encoders, their features and feature cache, and the object detector."""
