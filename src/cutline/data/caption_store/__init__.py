"""The caption store: which caption an image has, where it is kept, and whether a person wrote it."""
