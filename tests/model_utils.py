"""Helpers for inspecting a small trained model."""

import torch

from cutline.models.teacher_forcing import run_teacher_forcing


def run_scene_teacher_forcing(model, features, scenes):
    """Return the teacher forcing output for each scene's caption, followed by EOS."""
    captions = [[*model.encode_caption(scene.caption), model.tokenizer.eos_token_id] for scene in scenes]
    return run_teacher_forcing(model, features, captions, range(len(scenes)))


def get_token_id(model, word):
    [token_id] = model.encode_caption(word)
    return token_id


def get_concept_index(model, word):
    return int(model.detector.token_to_concept[get_token_id(model, word)]) - 1


def filter_by_animal(scenes, animal):
    return [scene for scene in scenes if animal in scene.caption]


def compute_next_logits(model, state, text):
    """Return the logits `(vocab_size,)` of the token after `text`. `state` must have one row."""
    for token_id in [model.decoder_start_token_id, *model.encode_caption(text)]:
        output = model.decode_step(torch.tensor([[token_id]]), state)
        state = output.state
    return model.compute_logits(output.hidden[:, -1])[0]


def predict_next_word(model, state, text):
    return model.tokenizer.decode([int(compute_next_logits(model, state, text).argmax())])
