"""Run pycocoevalcap 1.2, without SPICE. It needs Java.

python benchmarks/scoring_baseline.py RESULTS REFERENCES    print its scores for two COCO files, as JSON
python benchmarks/scoring_baseline.py FIXTURE               update the expected values in a test fixture
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer


def tokenize_groups(groups):
    """Return the PTB-tokenized captions of each group, by the group's index."""
    captions = {index: [{"caption": text} for text in group] for index, group in enumerate(groups)}
    return PTBTokenizer().tokenize(captions)


def compute_scores(candidates, references):
    """Return the corpus scores, the per-image scores and each image's tokenized captions."""
    candidate_tokens = tokenize_groups([text] for text in candidates)
    reference_tokens = tokenize_groups(references)
    bleu_results = zip(*Bleu(4).compute_score(reference_tokens, candidate_tokens, verbose=0), strict=True)
    scores = {f"Bleu_{order}": result for order, result in enumerate(bleu_results, start=1)}
    for name, metric in (("METEOR", Meteor), ("ROUGE_L", Rouge), ("CIDEr", Cider)):
        scores[name] = metric().compute_score(reference_tokens, candidate_tokens)
    return {
        "corpus": {name: float(corpus) for name, (corpus, _) in scores.items()},
        "images": {name: list(map(float, images)) for name, (_, images) in scores.items()},
        "tokens": [candidate_tokens[index] + reference_tokens[index] for index in candidate_tokens],
    }


def score_files(results_file, references_file):
    references = defaultdict(list)
    for row in json.loads(Path(references_file).read_bytes())["annotations"]:
        references[row["image_id"]].append(row["caption"])
    results = json.loads(Path(results_file).read_bytes())
    return compute_scores(
        [row["caption"] for row in results], [references[row["image_id"]] for row in results]
    )


def update_fixture(path):
    fixture = json.loads(path.read_bytes())
    images = fixture["images"]
    scores = compute_scores([image["caption"] for image in images], [image["references"] for image in images])
    for index, image in enumerate(images):
        image["scores"] = {name: float(f"{values[index]:.12g}") for name, values in scores["images"].items()}
    # The tokenizer looks ahead into the next line, so each text is followed by a typical caption.
    texts = [text for text, _ in fixture["tokens"]]
    tokenized_groups = tokenize_groups([text, "A dog"] for text in texts).values()
    tokens = [[text, lines[0]] for text, lines in zip(texts, tokenized_groups, strict=True)]

    def format_rows(rows):
        return ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)

    sections = [
        f'"{name}": [\n{format_rows(rows)}\n]' for name, rows in (("images", images), ("tokens", tokens))
    ]
    text = ",\n".join([f'"corpus": {json.dumps(scores["corpus"])}', *sections])
    path.write_text(f"{{\n{text}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        update_fixture(Path(sys.argv[1]))
    else:
        print(json.dumps(score_files(*sys.argv[1:])["corpus"]))
