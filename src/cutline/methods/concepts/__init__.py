"""Methods that detect words or attributes before they decode."""
