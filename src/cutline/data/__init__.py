"""Image and caption I/O: one image loader, and one reader or writer per format."""
