"""A detector's results, picture by picture."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from normfold.cli.show.terminal import count, say

if TYPE_CHECKING:
    from normfold.converter.jobs.detections import Detection

_MOST_ROWS = 20


def show_detections(detections: Sequence["Detection"], samples: int, most: int) -> None:
    """Of the first `most` pictures that have any."""
    pictures = [list(group) for _, group in groupby(detections, lambda found: found.sample)]
    shown = 0
    for own in pictures[:most]:
        say(f"{own[0].file or 'Sample ' + str(own[0].sample)}: {count(len(own), 'detection')}")
        for found in own[:_MOST_ROWS]:
            place = "centre {:.3f}, {:.3f}, size {:.3f} x {:.3f}".format(*found.box)
            say(f"  {found.label} ({found.score:.3f}): {place}")
            shown += 1
    if shown < len(detections):
        say(f"and {len(detections) - shown:,} more, which --json lists")
    if empty := samples - len(pictures):
        say(f"No detections in {count(empty, 'sample')}")
