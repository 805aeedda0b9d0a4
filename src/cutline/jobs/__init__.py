"""The entry points that run on a whole dataset: `cutline.train` and `cutline.evaluate`."""
