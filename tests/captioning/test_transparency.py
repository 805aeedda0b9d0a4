import io

import pytest
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from cutline.data.images import load_image

WHITE, BLACK, GRAY = (255, 255, 255), (0, 0, 0), (170, 170, 170)


def render_figure(text_color, axes_color, has_spines):
    figure = Figure(facecolor="none")
    axes = figure.subplots(subplot_kw={"facecolor": axes_color})
    axes.plot([0, 1, 4, 9])
    axes.set_title("Sales by year", color=text_color)
    axes.tick_params(colors=text_color)
    axes.spines[:].set(visible=has_spines, color=text_color)
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


@pytest.mark.parametrize(
    ("text_color", "axes_color", "has_spines", "expected"),
    [
        ("black", "white", True, WHITE),
        ("gray", "white", False, WHITE),
        ("black", "none", True, WHITE),
        ("white", "none", True, BLACK),
        ("white", "#202020", True, BLACK),
    ],
)
def test_load_image_keeps_figure_labels_visible(text_color, axes_color, has_spines, expected):
    content = render_figure(text_color, axes_color, has_spines)
    assert [load_image(content, size).getpixel((0, 0)) for size in (None, 64)] == [expected, expected]


@pytest.mark.parametrize(
    ("icon_color", "text_color", "expected"),
    [("red", "white", BLACK), ("red", "black", WHITE), ("black", "white", GRAY)],
)
def test_load_image_keeps_logo_text_visible(icon_color, text_color, expected):
    logo = Image.new("RGBA", (600, 200))
    draw = ImageDraw.Draw(logo)
    draw.ellipse((10, 10, 190, 190), icon_color)
    draw.text((220, 60), "Cutline", text_color, font_size=80)
    assert load_image(logo).getpixel((0, 0)) == expected


def test_load_image_keeps_partly_white_cutout_on_white():
    cutout = Image.new("RGBA", (400, 400))
    cutout.paste("brown", (100, 50, 300, 200))
    cutout.paste("white", (100, 200, 300, 350))
    assert load_image(cutout).getpixel((0, 0)) == WHITE


def test_load_image_keeps_black_title_visible_beside_white_grid():
    figure = Figure()
    axes = figure.subplots(subplot_kw={"title": "Sales"})
    axes.grid(color="white")
    axes.spines[:].set_color("white")
    axes.tick_params(colors="#555555")
    file = io.BytesIO()
    figure.savefig(file, format="png", transparent=True)
    assert load_image(file.getvalue()).getpixel((0, 0)) == GRAY
