"""Measure the gain from reranking, with paired confidence intervals.

    python benchmarks/reranking.py DATA MODEL RANKER... [--limit N]
    python benchmarks/reranking.py DATA VISUAL_CONCEPTS_MODEL

With no ranker, the model must be `visual-concepts`, whose MERT ranking is compared with likelihood.
"""

import argparse
from pathlib import Path

from methods import format_paired_comparison

import cutline


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("model")
    parser.add_argument("rankers", nargs="*")
    parser.add_argument("--limit", type=int)
    arguments = parser.parse_args()

    def evaluate_model(model, **options):
        return cutline.evaluate(model, arguments.data, limit=arguments.limit, **options)

    if arguments.rankers:
        results = {"no reranking": evaluate_model(arguments.model)}
        for ranker in arguments.rankers:
            results[Path(ranker).name] = evaluate_model(arguments.model, rerank=ranker)
    else:
        captioner = cutline.load(arguments.model)
        mert_scores = evaluate_model(captioner)
        captioner.model.rerank_weights.zero_()
        captioner.model.rerank_weights[0] = 1  # The first feature is the log-likelihood.
        results = {"by likelihood": evaluate_model(captioner), "by MERT": mert_scores}
    print(format_paired_comparison(results, arguments.data))


if __name__ == "__main__":
    main()
