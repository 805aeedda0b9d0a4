"""Flickr8k's `ExpertAnnotations.txt`: an image, a caption's id, and three scores from 1 to 4 on each line."""

import re
from pathlib import Path

from cutline.apps.human_eval.questions import DESCRIPTIVENESS_QUESTION, RatedCaption
from cutline.apps.human_eval.store import Ratings
from cutline.data.readers.captions import CAPTION_NUMBER_PATTERN
from cutline.data.readers.text_io import read_text
from cutline.errors import CutlineError

# The rows of the report.
ALL_CAPTIONS = "all captions"
MATCHED_CAPTIONS = "the image's own"
MISMATCHED_CAPTIONS = "another image's"

_CELL_PATTERN = re.compile(r'[^\s,;"]+')
_ROW_PATTERN = re.compile(rf"(\S+) (([^\s#]+){CAPTION_NUMBER_PATTERN})((?: [1-4](?:\.0)?)+)")


def read_expert_annotations(path: Path) -> Ratings:
    """Return the ratings, with an id from the token file as each `caption`.

    The scores on each line are sorted, so a column does not correspond to one rater.
    """
    rated_captions: dict[tuple[str, str], RatedCaption] = {}
    for line_number, line in enumerate(read_text(path).split("\n"), start=1):
        cells = _CELL_PATTERN.findall(line)
        if not cells:
            continue
        match = _ROW_PATTERN.fullmatch(" ".join(cells))
        if not match:
            raise CutlineError(
                f"{path}: this is not a study, and line {line_number} is not in the format of Flickr8k's "
                "ExpertAnnotations.txt (an image, a caption id such as a.jpg#0, and scores from 1 to 4): "
                f"{line!r:.80}"
            )
        image, caption_id, source_image, scores = match.groups()
        if (image, caption_id) in rated_captions:
            raise CutlineError(
                f"{path}: line {line_number} repeats the image and caption of an earlier line."
            )
        group = MATCHED_CAPTIONS if source_image == image else MISMATCHED_CAPTIONS
        answers = tuple(int(score[0]) for score in scores.split())
        rated_captions[image, caption_id] = RatedCaption(
            DESCRIPTIVENESS_QUESTION, image, caption_id, (ALL_CAPTIONS, group), answers
        )
    if not rated_captions:
        raise CutlineError(f"{path}: the file is empty.")
    return Ratings(list(rated_captions.values()), [ALL_CAPTIONS, MATCHED_CAPTIONS, MISMATCHED_CAPTIONS])
