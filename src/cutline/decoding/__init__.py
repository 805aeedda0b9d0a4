"""The decoder protocol, the generation options, and the beam search that all models share."""
