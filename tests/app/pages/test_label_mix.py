import io

import numpy as np
import pytest
from PIL import Image, ImageColor

from pocketfed.core.errors import PocketfedError
from pocketfed.federated.runs.folder import ClientMix
from pocketfed.pages.label_mix import MOST_ROWS, label_mix
from pocketfed.pages.png import label_mix_png


def mix_of(counts, names=()):
    return label_mix([ClientMix(f"c{at}", tuple(row)) for at, row in enumerate(counts)], names, ["run"])


def test_a_few_clients_keep_their_names_and_order():
    mix = mix_of([[0, 4], [3, 1], [0, 0]], ["cat", "\n"])
    assert [(row.client, row.size, row.shares) for row in mix.rows] == [
        ("c0", 4, (0, 1)),
        ("c1", 4, (0.75, 0.25)),
        ("c2", 0, (0, 0)),
    ]
    assert [name for name, _ in mix.labels] == ["cat", "'\\n'"]


def test_many_clients_are_shown_by_a_proportional_sample_of_real_ones():
    mix = mix_of([[0, 5] if at % 4 else [5, 0] for at in range(10_000)])
    assert [row.shares for row in mix.rows] == [(1, 0)] * (MOST_ROWS // 4) + [(0, 1)] * (MOST_ROWS * 3 // 4)
    assert "10,000 clients" in mix.note and f"{MOST_ROWS} are shown" in mix.note


def test_rare_labels_are_pooled():
    mix = mix_of([range(100)])
    assert [name for name, _ in mix.labels] == [*map(str, range(81, 100)), "81 others"]
    assert mix.rows[0].shares[-1] == pytest.approx(sum(range(81)) / sum(range(100)))


def test_counts_of_different_lengths_are_refused():
    with pytest.raises(PocketfedError, match="same labels"):
        mix_of([[1], [1, 2]])


def test_the_picture_gives_each_label_its_share_of_the_ink():
    mix = mix_of([[1, 3, 0], [1, 1, 2]] * 5)
    pixels = np.array(Image.open(io.BytesIO(label_mix_png(mix))).convert("RGB"))
    ink = np.array([(pixels == ImageColor.getrgb(colour)).all(axis=2).sum() for _, colour in mix.labels])
    assert ink / ink.sum() == pytest.approx([0.25, 0.5, 0.25], abs=0.01)
