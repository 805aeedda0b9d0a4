"""Dense captions and paragraphs."""
