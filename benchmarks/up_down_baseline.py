"""The baseline for training_speed.py: Up-Down, implemented as in ImageCaptioning.pytorch.

It computes in fp32, copies an image's features for each caption and beam, runs the output layer at each step,
and decodes every row up to the length of the longest caption.
"""

import torch
from torch import nn


class PlainUpDown(nn.Module):
    def __init__(self, vocab_size, feature_dim, hidden_size):
        super().__init__()
        self.embedding = nn.Sequential(nn.Embedding(vocab_size, hidden_size), nn.ReLU(), nn.Dropout(0.5))
        self.global_projection = nn.Sequential(
            nn.Linear(feature_dim, hidden_size), nn.ReLU(), nn.Dropout(0.5)
        )
        self.region_projection = nn.Sequential(
            nn.Linear(feature_dim, hidden_size), nn.ReLU(), nn.Dropout(0.5)
        )
        self.key = nn.Linear(hidden_size, hidden_size)
        self.query = nn.Linear(hidden_size, hidden_size)
        self.score = nn.Linear(hidden_size, 1)
        self.attention_lstm = nn.LSTMCell(3 * hidden_size, hidden_size)
        self.language_lstm = nn.LSTMCell(2 * hidden_size, hidden_size)
        self.lm_head = nn.Sequential(
            nn.Dropout(0.5), nn.Linear(hidden_size, vocab_size), nn.LogSoftmax(dim=1)
        )

    def init_state(self, features, rows_per_image):
        """Return the attention memory and the LSTM state for `features` (batch, regions, feature_dim)."""
        regions = self.region_projection(features)
        memory = (self.global_projection(features.mean(1)), regions, self.key(regions))
        state = [regions.new_zeros(len(features) * rows_per_image, regions.shape[2])] * 4
        return [tensor.repeat_interleave(rows_per_image, dim=0) for tensor in memory], state

    def decode_step(self, token_ids, memory, state):
        """Return log-probabilities (rows, vocab_size) and the next state, [h1, c1, h2, c2]."""
        global_features, regions, keys = memory
        inputs = torch.cat([state[2], global_features, self.embedding(token_ids)], dim=1)
        h1, c1 = self.attention_lstm(inputs, state[:2])
        weights = self.score(torch.tanh(keys + self.query(h1)[:, None])).softmax(dim=1)
        h2, c2 = self.language_lstm(torch.cat([(weights.mT @ regions)[:, 0], h1], dim=1), state[2:])
        return self.lm_head(h2), [h1, c1, h2, c2]

    def compute_loss(self, features, captions):
        """`captions` is (batch, sequence): the start token, the words, the end token, then -1 as padding."""
        memory, state = self.init_state(features, len(captions) // len(features))
        step_logprobs = []
        for token_ids in captions.clamp(min=0).T[:-1]:
            logprobs, state = self.decode_step(token_ids, memory, state)
            step_logprobs.append(logprobs)
        all_logprobs = torch.stack(step_logprobs, dim=1).flatten(0, 1)
        return nn.functional.nll_loss(all_logprobs, captions[:, 1:].flatten(), ignore_index=-1)

    @torch.no_grad()
    def run_beam_search(self, features, beam_size, step_count):
        """Return the token ids (batch, 1 + step_count) of each image's best hypothesis."""
        batch_size = len(features)
        image_indices = torch.arange(batch_size, device=features.device)[:, None]
        memory, state = self.init_state(features, beam_size)
        scores = features.new_tensor([0] + [-1e9] * (beam_size - 1)).repeat(batch_size, 1)
        token_ids = features.new_zeros(batch_size * beam_size, 1, dtype=torch.long)
        for _ in range(step_count):
            logprobs, state = self.decode_step(token_ids[:, -1], memory, state)
            vocab_size = logprobs.shape[1]
            scores, indices = (scores.view(-1, 1) + logprobs).view(batch_size, -1).sort(descending=True)
            scores = scores[:, :beam_size].contiguous()
            indices = indices[:, :beam_size]
            rows = (beam_size * image_indices + indices // vocab_size).flatten()
            state = [tensor[rows] for tensor in state]
            token_ids = torch.cat([token_ids[rows], (indices % vocab_size).reshape(-1, 1)], dim=1)
        return token_ids[::beam_size]
