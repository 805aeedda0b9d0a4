"""Size limits that Python, the command line and the HTTP server share. `Options` has each option's range."""

MAX_WORDS = 500
"""Words in a caption."""
MAX_BATCH_SIZE = 1024
"""Images in a batch."""

MAX_ROWS = 128
"""Hypotheses for one image: `beam` or `n`, doubled for each keyword."""
MAX_SEARCH_WORDS = 200 * MAX_ROWS
"""Hypotheses for one image times `max_length`. It bounds the pretrained model's KV cache."""

MAX_CHARACTERS = 2000
"""Characters in a prompt, and in each phrase of `ban`, `opening` and `keyword`."""
