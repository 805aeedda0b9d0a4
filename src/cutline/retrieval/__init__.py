"""Image-text scorers, and the stored embeddings that they search."""
