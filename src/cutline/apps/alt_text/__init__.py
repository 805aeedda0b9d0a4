"""Add alt text to the images in HTML and Markdown pages. This package does not import torch."""
