"""`Captioner`, model loading, and the keyword, box, region and paragraph pipelines for any model."""
