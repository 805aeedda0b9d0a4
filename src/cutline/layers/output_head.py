"""The last linear layer of a network."""

from torch import nn


class OutputHead(nn.Linear):
    """Maps hidden states to logits or values. Its weight is optimized with AdamW, never with Muon."""
