"""Methods that generate in several styles."""
