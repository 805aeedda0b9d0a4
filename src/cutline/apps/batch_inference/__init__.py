"""Distributed captioning on Ray. The inputs are split into work units, and each becomes one part file."""
