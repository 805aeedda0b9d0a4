"""Low-rank adaptation of the pretrained model."""
