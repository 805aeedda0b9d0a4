"""On-disk state: hub snapshots, model directories, checkpoints, journals and cache metadata."""
