"""The training loop, its stages, and the objectives that it optimizes."""
