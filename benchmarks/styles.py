"""Measure whether styled captions have the requested style, and still describe their image.

    python benchmarks/styles.py FLICKR8K FLICKRSTYLE MODEL [--split val] [--images 1000]

FlickrStyle10K's test images are Flickr8k's `val`. To tune, use `--split none`: the 91 images in no split.
A logistic regression on unigrams and bigrams, fitted to the training sentences, classifies each caption as
plain, funny or romantic. The match is SigLIP's cosine similarity with the caption's image, and with another.
"""

import argparse
import csv
from collections import Counter
from itertools import pairwise
from pathlib import Path

import torch

import cutline
from cutline.data.dataset import read_dataset
from cutline.jobs.features import cache_features
from cutline.models.generation import generate_captions
from cutline.text.ptb import tokenize_lines
from cutline.training.distributed import DistributedContext

STYLES = ("", "funny", "romantic")


class StyleClassifier:
    def __init__(self, corpora):
        """Fit the classifier. `corpora` has a list of sentences for each of `STYLES`."""
        counts = Counter(
            ngram for corpus in corpora for line in tokenize_lines(corpus) for ngram in extract_ngrams(line)
        )
        ngrams = [ngram for ngram, count in counts.items() if count > 1]
        self.ngram_ids = {ngram: index for index, ngram in enumerate(ngrams)}
        self.weights = torch.zeros(len(self.ngram_ids), len(corpora), requires_grad=True)
        inputs = self.encode_texts([text for corpus in corpora for text in corpus])
        labels = torch.tensor([label for label, corpus in enumerate(corpora) for _ in corpus])
        optimizer = torch.optim.Adam([self.weights], 0.05)
        for _ in range(80):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(self.compute_logits(*inputs), labels)
            (loss + 3e-5 * self.weights.square().sum()).backward()
            optimizer.step()

    def encode_texts(self, texts):
        """Return the concatenated n-gram ids and each text's offset, as `embedding_bag` takes them."""
        rows = [
            [self.ngram_ids[ngram] for ngram in extract_ngrams(line) if ngram in self.ngram_ids]
            for line in tokenize_lines(texts)
        ]
        offsets = torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)
        return torch.tensor([ngram_id for row in rows for ngram_id in row]), offsets

    def compute_logits(self, ngram_ids, offsets):
        return torch.nn.functional.embedding_bag(ngram_ids, self.weights, offsets, mode="sum")

    def format_predictions(self, texts):
        """Return the percentage of `texts` that is classified as each of `STYLES`."""
        counts = self.compute_logits(*self.encode_texts(texts)).argmax(1).bincount(minlength=len(STYLES))
        return " / ".join(f"{fraction:.1%}" for fraction in (counts / len(texts)).tolist())


def extract_ngrams(line):
    words = ["^", *line.split(), "$"]
    return {*words, *pairwise(words)}


def read_style_rows(directory, style):
    with Path(directory, f"{style}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_style_captions(directory, style, split):
    return [row["caption"] for row in read_style_rows(directory, style) if row["split"] == split]


def get_first_captions(examples):
    return [example.captions[0] for example in examples]


def generate_texts(captioner: cutline.Captioner, features, **overrides):
    captions = generate_captions(captioner.model, features, captioner.resolve_options(**overrides))
    return [caption.text for caption in captions]


def compute_mean_similarity(text_embeddings, image_embeddings):
    return (text_embeddings * image_embeddings).sum(1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("flickr", "styles", "model"):
        parser.add_argument(name)
    parser.add_argument("--split", default="val")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--matched", type=int, default=300, help="The number of images for the match score.")
    parser.add_argument("--people", action="store_true", help="Also compute the references' match score.")
    parser.add_argument("--rerank", help="A reranker, applied only to the styled captions.")
    arguments = parser.parse_args()

    dataset = read_dataset(arguments.flickr)
    corpora = [get_first_captions(dataset.get_split("train"))]
    corpora += [read_style_captions(arguments.styles, style, "train") for style in STYLES[1:]]
    classifier = StyleClassifier(corpora)
    print("Classified as plain / funny / romantic:")
    for style in STYLES:
        if style:
            texts = read_style_captions(arguments.styles, style, "test")
        else:
            texts = get_first_captions(dataset.get_split("val"))
        print(f"  {style or 'plain'} test references: {classifier.format_predictions(texts)}")

    examples = dataset.get_split(None if arguments.split == "none" else arguments.split)[: arguments.images]
    dataset.examples = examples
    captioner = cutline.load(arguments.model)
    matcher = cutline.Matcher()
    distributed = DistributedContext(captioner.model.device_config)
    features = cache_features(dataset, captioner.model.encoder, distributed)(examples)
    matcher_features = cache_features(dataset, matcher.encoder, distributed)(examples)
    image_embeddings = matcher.embed_images(matcher_features)[: arguments.matched]
    match_count = len(image_embeddings)
    if arguments.people:
        for style in STYLES:
            rows = read_style_rows(arguments.styles, style) if style else []
            references = {row["image"]: row["caption"] for row in rows}
            texts = [
                references.get(Path(example.name).name, example.captions[0])
                for example in examples[:match_count]
            ]
            match = compute_mean_similarity(matcher.embed_texts(texts), image_embeddings)
            print(f"  {style or 'plain'} references: match {match:.4f}")

    for style in STYLES:
        reranking_captioner = cutline.load(arguments.model, rerank=arguments.rerank if style else None)
        texts = generate_texts(reranking_captioner, features, style=style)
        no_emphasis_texts = generate_texts(captioner, features, style=style, emphasis=0)
        print(f"  with no emphasis: {classifier.format_predictions(no_emphasis_texts)}")
        text_embeddings = matcher.embed_texts(texts[:match_count])
        match = compute_mean_similarity(text_embeddings, image_embeddings)
        shuffled_match = compute_mean_similarity(text_embeddings, image_embeddings.roll(match_count // 2, 0))
        print(
            f"  {style or 'plain'}: {classifier.format_predictions(texts)}; "
            f"match {match:.4f}, shuffled {shuffled_match:.4f}; {len(set(texts)) / len(texts):.0%} distinct"
        )
        print(*(f"    {text}" for text in texts[:6]), sep="\n", flush=True)


if __name__ == "__main__":
    main()
