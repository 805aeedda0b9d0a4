"""Measure the relevance, novelty and repetition of generated poems.

    python benchmarks/poems.py FLICKR8K POEMS MODEL... [--split val] [--images 1000]

Relevance is measured with MiniLM, which training does not use. Each poem ranks 100 images, including its own,
by cosine similarity to their reference captions. Novelty is the fraction of a poem's bigrams that occur in
the training poems, but not among their 2,000 most frequent.
"""

import argparse
from collections import Counter
from itertools import pairwise, product
from pathlib import Path

import torch
import transformers

import cutline
from cutline.data.dataset import Example, read_dataset
from cutline.data.text_corpus import read_texts
from cutline.text.poetry import split_poem_lines

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 64
RANKING_GROUP_SIZE = 100
TOP_K = 10
FREQUENT_BIGRAM_COUNT = 2000


@torch.inference_mode()
def embed_texts(texts):
    """Return normalized sentence embeddings (text_count, hidden)."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDING_MODEL)
    model = transformers.AutoModel.from_pretrained(EMBEDDING_MODEL)
    embeddings = []
    for start in range(0, len(texts), BATCH_SIZE):
        inputs = tokenizer(
            texts[start : start + BATCH_SIZE], padding=True, truncation=True, return_tensors="pt"
        )
        embeddings.append((model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(dim=1))
    return torch.nn.functional.normalize(torch.cat(embeddings))


def embed_references(examples: list[Example]):
    """Return the normalized mean embedding of each image's captions, (image_count, hidden)."""
    embeddings = embed_texts([caption for example in examples for caption in example.captions])
    groups = embeddings.split([len(example.captions) for example in examples])
    return torch.nn.functional.normalize(torch.stack([group.mean(dim=0) for group in groups]))


def extract_bigrams(poem):
    return [bigram for line in split_poem_lines(poem) for bigram in pairwise(line.lower().split())]


def compute_ranks(poems, image_embeddings):
    """Return the rank, from 1, of each poem's image within its group of `RANKING_GROUP_SIZE`."""
    poem_embeddings = embed_texts([" ".join(split_poem_lines(poem)) for poem in poems])
    poem_groups = poem_embeddings.split(RANKING_GROUP_SIZE)
    image_groups = image_embeddings.split(RANKING_GROUP_SIZE)
    ranks = []
    for poem_group, image_group in zip(poem_groups, image_groups, strict=True):
        similarities = poem_group @ image_group.T
        ranks.append((similarities >= similarities.diagonal()[:, None]).sum(dim=1))
    return torch.cat(ranks)


def print_metrics(poems, image_embeddings, training_poems):
    ranks = compute_ranks(poems, image_embeddings)
    bigram_counts = Counter(bigram for poem in training_poems for bigram in extract_bigrams(poem))
    rare_bigrams = bigram_counts.keys() - dict(bigram_counts.most_common(FREQUENT_BIGRAM_COUNT)).keys()
    training_lines = {line.lower() for poem in training_poems for line in split_poem_lines(poem)}
    bigrams = [bigram for poem in poems for bigram in extract_bigrams(poem)]
    lines = [line.lower() for poem in poems for line in split_poem_lines(poem)]
    word_lists = [poem.lower().split() for poem in poems]
    word_count = sum(map(len, word_lists))
    metrics = {
        f"own image in the top {TOP_K}": (ranks <= TOP_K).float().mean(),
        "novelty": sum(bigram in rare_bigrams for bigram in bigrams) / len(bigrams),
        "lines copied": sum(line in training_lines for line in lines) / len(lines),
        "distinct poems": len(set(poems)) / len(poems),
        "distinct words in a poem": sum(len(set(words)) for words in word_lists) / word_count,
    }
    print(*(f"{name} {fraction:.1%}" for name, fraction in metrics.items()), sep=", ", end=", ")
    print(f"{len(lines) / len(poems):.1f} lines, {word_count / len(poems):.0f} words")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flickr")
    parser.add_argument("poems", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=1000)
    arguments = parser.parse_args()

    corpus = read_texts(arguments.poems, is_poetry=True)
    training_poems = [poem for entry in corpus.images for poem in entry.captions]
    examples = {example.name: example for example in read_dataset(arguments.flickr).examples}
    image_embeddings = None
    for model, emphasis in product(arguments.models, (0, None)):
        scores = cutline.evaluate(
            model, arguments.flickr, split=arguments.split, limit=arguments.images, emphasis=emphasis
        )
        if image_embeddings is None:
            image_embeddings = embed_references([examples[name] for name in scores.images])
        print(model, "with no emphasis" if emphasis == 0 else "")
        print_metrics(scores.captions, image_embeddings, training_poems)
        for name, poem in list(zip(scores.images, scores.captions, strict=True))[:4]:
            print(f"  [{examples[name].captions[0]}]", *split_poem_lines(poem), sep="\n    ")


if __name__ == "__main__":
    main()
