"""Compare captions constrained to contain a keyword with the same model's unconstrained captions.

    python benchmarks/keywords.py DATA MODEL... [--split val] [--images 1000] [--beam 3]

The keyword is a content word of each image's first reference that every model can generate. CIDEr is computed
against that reference, and against the other four. With several models, each is compared with the first.
"""

import argparse
import random
import time
from dataclasses import replace

import cutline
from cutline.data.dataset import Example, read_dataset
from cutline.decoding.constraints import compile_phrase_pattern
from cutline.decoding.lexical_constraints import can_generate_phrase
from cutline.jobs.features import cache_features
from cutline.models.generation import generate_captions
from cutline.text.chunks import split_into_chunks
from cutline.training.distributed import DistributedContext

BATCH_SIZE = 48
STOP_WORDS = ("is", "are", "has", "have", "be", "being", "and")


def sample_keyword(example: Example, captioners: list[cutline.Captioner]):
    """Return a noun, adjective or verb of the first reference that all `captioners` can generate, or None."""
    words = [
        token.strip()
        for chunk in split_into_chunks(example.captions[0])
        for token, tag in zip(chunk.tokens, chunk.tags, strict=True)
        if tag.startswith(("NN", "JJ", "VB")) and token.strip().isalpha() and token[0] == " "
    ]
    candidates = [word for word in words if word not in STOP_WORDS]
    for captioner in captioners:
        options = captioner.resolve_options()
        candidates = [
            word for word in candidates if can_generate_phrase(word, captioner.model.tokenizer, options)
        ]
    return random.Random(example.digest).choice(candidates) if candidates else None


def time_generation(
    captioner: cutline.Captioner, read_features, examples, options: cutline.Options, keywords=()
):
    """Return the captions of `examples`, and the CPU seconds that decoding took."""
    texts = []
    seconds = 0.0
    for start in range(0, len(examples), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        features = read_features(examples[rows])
        per_image_options = tuple(replace(options, keyword=keyword) for keyword in keywords[rows])
        start_time = time.process_time()
        captions = generate_captions(
            captioner.model, features, replace(options, per_image_options=per_image_options)
        )
        seconds += time.process_time() - start_time
        texts += [caption.text for caption in captions]
    return texts, seconds


def print_cider_comparison(title, systems, references):
    comparison = cutline.compare(systems, references, metrics=["cider"])
    print(f"CIDEr against {title}:")
    for name, scores in comparison.scores.items():
        difference = comparison.differences.get(name, {}).get("CIDEr")
        interval = [f"{100 * bound:+.1f}" for bound in difference.interval] if difference else ""
        print(f"  {name}: {100 * scores['CIDEr']:.1f} {interval}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--beam", type=int, default=3)
    arguments = parser.parse_args()

    dataset = read_dataset(arguments.data)
    captioners = [cutline.load(model) for model in arguments.models]
    examples = []
    keywords = []
    for example in dataset.get_split(arguments.split)[: arguments.images]:
        keyword = sample_keyword(example, captioners)
        if keyword:
            examples.append(example)
            keywords.append(keyword)
    dataset.examples = examples

    systems = {}
    for name, captioner in zip(arguments.models, captioners, strict=True):
        distributed = DistributedContext(captioner.model.device_config)
        read_features = cache_features(dataset, captioner.model.encoder, distributed)
        options = captioner.resolve_options(beam=arguments.beam)
        unconstrained, unconstrained_seconds = time_generation(captioner, read_features, examples, options)
        constrained, seconds = time_generation(captioner, read_features, examples, options, keywords)
        pairs = list(zip(keywords, constrained, strict=True))
        match_count = sum(bool(compile_phrase_pattern(word).search(text.casefold())) for word, text in pairs)
        last_count = sum(text.rstrip(".").endswith(word) for word, text in pairs)
        reference_last_count = sum(
            example.captions[0].rstrip(" .").endswith(word)
            for word, example in zip(keywords, examples, strict=True)
        )
        print(
            f"{name}: keyword in {match_count} of {len(pairs)}, "
            f"last in {last_count} (references: {reference_last_count})"
        )
        print(f"  decoding took {seconds / unconstrained_seconds:.2f} times as long as without a keyword")
        print(*(f"  {word}: {text}" for word, text in pairs[:12]), sep="\n")
        systems[f"{name} unconstrained"] = unconstrained
        systems[f"{name} keyword"] = constrained

    keyword_systems = {name: texts for name, texts in systems.items() if name.endswith("keyword")}
    for title, indices in (("the other references", slice(1, None)), ("the keyword's reference", slice(1))):
        references = [example.captions[indices] for example in examples]
        print_cider_comparison(title, systems, references)
        if len(keyword_systems) > 1:
            print_cider_comparison(title, keyword_systems, references)


if __name__ == "__main__":
    main()
