"""Recurrent decoders without attention."""
