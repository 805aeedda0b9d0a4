"""Run the `actor-critic` ablation, with paired confidence intervals against its supervised policy.

python benchmarks/lookahead.py DATA POLICY OUT [--split val]
"""

import argparse
from pathlib import Path

from methods import format_paired_comparison

import cutline


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "policy", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()

    def train_model(name, start, **settings):
        return cutline.train(
            arguments.data, arguments.out / name, method="actor-critic", start=start, **settings
        )

    def evaluate_model(model, **options):
        return cutline.evaluate(model, arguments.data, split=arguments.split, **options)

    pretrained = train_model("pretrained", arguments.policy, reward_epochs=0)
    joint = train_model("joint", pretrained, embedding_epochs=0, value_epochs=0)
    beam = cutline.load(joint).resolve_options().beam
    results = {
        "policy alone": evaluate_model(arguments.policy),
        f"policy alone, beam {beam}": evaluate_model(arguments.policy, beam=beam),
        "re-ranking": evaluate_model(arguments.policy, rerank=pretrained),
        "lookahead, no joint training": evaluate_model(pretrained),
        "joint training, no lookahead": evaluate_model(joint, lookahead=0),
        "all": evaluate_model(joint),
    }
    print(format_paired_comparison(results, arguments.data))
    for name in ("policy alone", "all"):
        print(name, *results[name].captions[:4], sep="\n  ")


if __name__ == "__main__":
    main()
