import json
from pathlib import Path

import pytest
from PIL import Image

from cutline.apps.human_eval.agreement import compute_agreement_statistics
from cutline.apps.human_eval.flickr8k_annotations import read_expert_annotations
from cutline.apps.human_eval.plot import create_cumulative_plot
from cutline.apps.human_eval.questions import AUTHORSHIP_QUESTION, DESCRIPTIVENESS_QUESTION, RatedCaption
from cutline.apps.human_eval.report import format_text_report
from cutline.apps.human_eval.store import Ratings
from cutline.apps.human_eval.summary import summarize_ratings
from cutline.metrics.report import format_aligned_table

FLICKR8K_PATH = Path(__file__).parents[3] / "shared/data/flickr8k/ExpertAnnotations.txt"
ANNOTATIONS = "a.jpg\ta.jpg#0\t4\t4\t4\na.jpg\tb.jpg#1\t1\t1\t2\nb.jpg\ta.jpg#2\t2\t3\t4\n"


@pytest.fixture
def annotations_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("experts.txt").write_text(ANNOTATIONS)
    return Path("experts.txt")


def create_ratings(question=DESCRIPTIVENESS_QUESTION, **systems):
    rated_captions = [
        RatedCaption(question, str(image), "", (name,), answers)
        for name, images in systems.items()
        for image, answers in enumerate(images)
    ]
    return Ratings(rated_captions, list(systems), {"ann": 1})


@pytest.mark.parametrize(
    ("raters", "expected_alpha"),
    [
        (["123321412...", "1233224125.3", ".3332342251.", "12332441251."], 0.815),
        (["1211111121", "2221121111"], 0.095),
    ],
)
def test_alpha_matches_krippendorff_examples(raters, expected_alpha):
    units = [[int(value) for value in unit if value != "."] for unit in zip(*raters, strict=True)]
    alpha = compute_agreement_statistics(
        [[unit] for unit in units if len(unit) > 1], level_count=5
    ).compute_corpus_scores()["alpha"]
    assert alpha == pytest.approx(expected_alpha, abs=5e-4)


def test_mean_weights_captions_equally():
    [summary] = summarize_ratings(create_ratings(alpha=[(1, 1, 1, 2), (4,)]))
    assert summary.systems[0].mean.value == (1.25 + 4) / 2
    assert (summary.agreement.captions, summary.agreement.same) == (1, 0.5)


def test_intervals_are_over_images_and_differences_are_paired():
    low = [(1,) * 5, (3,) * 5] * 50
    high = [(2,) * 5, (4,) * 5] * 50
    first, better, same = summarize_ratings(create_ratings(first=low, better=high, same=low))[0].systems
    assert (first.mean.low, first.mean.high) == pytest.approx((2 - 0.196, 2 + 0.196), abs=0.03)
    assert first.difference is None
    assert (better.difference.low, better.difference.high) == pytest.approx((1, 1))
    assert better.p < 0.002 and same.p == 1


def test_report_states_undefined_statistics():
    single_answer = create_ratings(AUTHORSHIP_QUESTION, alpha=[(2,)])
    equal_answers = create_ratings(AUTHORSHIP_QUESTION, alpha=[(2, 2), (2, 2)])
    assert "alpha  100.0%  " in format_text_report(single_answer, summarize_ratings(single_answer))
    assert "no caption has two raters" in format_text_report(single_answer, summarize_ratings(single_answer))
    assert "alpha is undefined" in format_text_report(equal_answers, summarize_ratings(equal_answers))


def test_report_of_new_study_has_no_ratings_or_plot(create_study, run_rate):
    create_study(1)
    assert run_rate("report").stdout == "No ratings yet.\n"
    assert "has no answers" in run_rate("report --plot plot.png", exit_code=2).stderr


def test_plot_shows_cumulative_fractions():
    figure = create_cumulative_plot(
        summarize_ratings(create_ratings(**{"_$x^$": [(1, 2), (3, 3), (3, 3), (4, 4)]}))
    )
    [line] = figure.axes[0].lines
    assert line.get_xydata().tolist() == [[1, 1], [1.5, 1], [2, 0.75], [3, 0.75], [4, 0.25]]
    assert line.get_drawstyle() == "steps-pre"
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_$x^$ (mean 2.88)"]
    figure.draw_without_rendering()


def test_report_formats_annotations_as_text_json_and_plot(annotations_path, run_rate):
    lines = [line.split() for line in run_rate("report experts.txt --plot plot.png").stdout.splitlines()]
    assert ["the", "image's", "own", "4.00", "1", "3"] in lines
    assert ["all", "captions", *["66.7%"] * 4, *["33.3%"] * 2] in lines
    assert Image.open("plot.png").format == "PNG"
    assert "--overwrite" in run_rate("report experts.txt --plot plot.png", exit_code=2).stderr

    [question] = json.loads(run_rate("report experts.txt --json").stdout)["questions"]
    assert [system["mean"]["value"] for system in question["systems"]] == pytest.approx([25 / 9, 4, 13 / 6])
    assert question["agreement"]["same"] == pytest.approx(4 / 9)


def test_annotation_reader_accepts_spreadsheet_export(annotations_path):
    expected = read_expert_annotations(annotations_path)
    annotations_path.write_bytes(
        ("\ufeff" + ANNOTATIONS.replace("\t", ";").replace("\n", ";\r\n;;\r\n")).encode()
    )
    assert read_expert_annotations(annotations_path) == expected


@pytest.mark.parametrize("line", ["b.jpg c.jpg#0 1 5 1", "b.jpg c.jpg#0 1.0 3 0", "a.jpg a.jpg#0 1 1 1"])
def test_annotation_reader_names_invalid_line(annotations_path, run_rate, line):
    annotations_path.write_text(ANNOTATIONS + line)
    assert "line 4" in run_rate("report experts.txt", exit_code=2).stderr


@pytest.mark.skipif(not FLICKR8K_PATH.exists(), reason="needs Flickr8k")
def test_flickr8k_agreement_matches_reference():
    [summary] = summarize_ratings(read_expert_annotations(FLICKR8K_PATH))
    assert [system.captions for system in summary.systems] == [5822, 158, 5664]
    assert summary.agreement.alpha.value == pytest.approx(0.6939, abs=1e-4)  # the krippendorff package's


@pytest.mark.parametrize("plot_name", ["existing.png", "plot.gif", "missing/plot.png"])
def test_report_is_printed_when_the_plot_is_refused(annotations_path, run_rate, plot_name):
    Path("existing.png").write_text("original")
    result = run_rate(f"report experts.txt --plot {plot_name}", exit_code=2)
    assert result.stdout == run_rate("report experts.txt").stdout
    assert Path("existing.png").read_text() == "original"


def test_overwrite_requires_plot(annotations_path, run_rate):
    assert "only with --plot" in run_rate("report experts.txt --overwrite", exit_code=2).stderr


@pytest.mark.filterwarnings("error")
def test_legend_with_long_names_fits_in_the_figure():
    names = [f"{'experiments/W' * 14}-{index}" for index in range(8)]
    figure = create_cumulative_plot(
        summarize_ratings(create_ratings(**{name: [(1,), (4,)] for name in names}))
    )
    figure.draw_without_rendering()
    legend_box = figure.legends[0].get_window_extent()
    axes_box = figure.axes[0].get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in legend_box.corners())
    assert not legend_box.overlaps(axes_box)
    assert axes_box.height > 3 * figure.dpi
    labels = [text.get_text().replace("\n", "") for text in figure.legends[0].get_texts()]
    assert labels == [f"{name} (mean 2.50)" for name in names]


@pytest.mark.filterwarnings("error")  # Matplotlib warns of each glyph that it draws as a box.
def test_legend_has_no_missing_glyphs(caplog):
    # Only Matplotlib's bundled STIX font has U+2316, and U+0378 is unassigned.
    names = ["a\u2316", "b\u0378", "日本語モデル"]
    figure = create_cumulative_plot(summarize_ratings(create_ratings(**{name: [(2,)] for name in names})))
    figure.draw_without_rendering()
    labels = [text.get_text().removesuffix(" (mean 2.00)") for text in figure.legends[0].get_texts()]
    assert labels[:2] == [names[0], "system 2"]
    assert labels[2] in (names[2], "system 3")
    assert "'system 2'" in caplog.text


def test_table_columns_align_by_display_width():
    rows = [["", "模型"], ["日本語", "1"], ["cafe\u0301", "22"]]
    assert format_aligned_table(rows).splitlines() == ["        模型", "日本語     1", "cafe\u0301      22"]
