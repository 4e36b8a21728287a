"""Draw a sample of a packed dataset's scanpaths, to check their registration before training."""

import math
from pathlib import Path

from reggaze.data.packed_dataset import PackedDataset
from reggaze.geometry import Box
from reggaze.report.figures.scanpath import draw_fixations, draw_image
from reggaze.report.figures.style import add_caption, open_figure
from reggaze.utils.rng import create_rng

SAMPLED_SCANPATH_COUNT = 6
COLUMN_COUNT = 2
PANEL_WIDTH_INCHES, PANEL_HEIGHT_INCHES = 5.5, 4.2


def save_packed_scanpaths_figure(dataset_path: Path, figure_path: Path) -> None:
    """Draw randomly sampled scanpaths on their images. Each expression appears once before any repeats."""
    dataset = PackedDataset(dataset_path, "scanpaths")
    indices = create_rng(0, "scanpaths").permutation(len(dataset.items)).tolist()
    index_by_ref_id = {dataset.items[index]["ref_id"]: index for index in indices}
    sampled_indices = list(dict.fromkeys([*index_by_ref_id.values(), *indices]))[:SAMPLED_SCANPATH_COUNT]
    row_count = math.ceil(len(sampled_indices) / COLUMN_COUNT)
    with open_figure(figure_path) as figure:
        figure.set_size_inches(COLUMN_COUNT * PANEL_WIDTH_INCHES, row_count * PANEL_HEIGHT_INCHES)
        for panel_number, index in enumerate(sampled_indices, start=1):
            item = dataset.items[index]
            axes = figure.add_subplot(row_count, COLUMN_COUNT, panel_number)
            draw_image(
                axes, dataset.load_image(item["image"]), dataset.image_sizes[item["image"]], Box(*item["box"])
            )
            draw_fixations(axes, item["id"], ["BOS", *item["words"], "EOS"], item["gaze"], title_width=60)
        add_caption(
            figure,
            "Fixations should lie on objects, and reach the red target after the word that identifies it. "
            "BOS is before the first word, and EOS after the last.",
        )
