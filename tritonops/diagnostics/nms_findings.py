"""Explains why two NMS results differ: which box, which rival, and their IoU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from tritonops._core.bridge import to_numpy
from tritonops._core.wrapper import OPERATORS
from tritonops_reference.boxes._rectangles import Rectangles, overlap, rectangles_of, turned
from tritonops_reference.boxes.quadrilaterals import paired_overlap
from tritonops_reference.common.types import compute_type
from tritonops_reference.nms.nms import Geometry, best_first, edges_of, paired_iou

Array = np.ndarray


@dataclass(frozen=True)
class Contest:
    """The candidates of one image, and the rule that they are judged by."""

    boxes: Array
    scores: Array
    labels: Array | None
    iou_threshold: float
    score_threshold: float | None
    geometry: Geometry
    name: Callable[[int], str] = "box {}".format

    def ious(self, box: int, others: Array) -> Array:
        if self.geometry.rotated_format == "quadrilateral":
            corners = self.boxes.astype(compute_type(self.boxes), copy=False)
            return np.nan_to_num(paired_overlap(corners[others], corners[np.full_like(others, box)]))
        if self.geometry.rotated_format:
            with np.errstate(all="ignore"):
                pairs = self._rectangles(others), self._rectangles(np.full_like(others, box))
                return np.nan_to_num(overlap(*pairs, "union"))
        edges = edges_of(self.boxes[np.append(others, box)], self.geometry.unordered)
        return np.nan_to_num(paired_iou(edges[:, :-1], edges[:, -1:], self.geometry.inclusive))

    def outlines(self, indices: Array) -> Array:
        """[K, 4, 2]: the corners of these boxes, for drawing."""
        if self.geometry.rotated_format == "quadrilateral":
            return self.boxes[indices].reshape(-1, 4, 2)
        if not self.geometry.rotated_format:
            return self.boxes[indices][:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        shapes, signs = self._rectangles(indices), np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])[..., None]
        return np.stack([(shapes.centre + turned(sign * shapes.half, shapes.axis)).T for sign in signs], 1)

    def _rectangles(self, indices: Array) -> Rectangles:
        assert self.geometry.rotated_format
        return rectangles_of(self.boxes[indices], self.geometry.rotated_format, compute_type(self.boxes))

    def rival(self, box: int, among: Array, same_class: bool = True) -> tuple[int | None, Any]:
        """The box of `among` that overlaps `box` most, and their IoU."""
        if self.labels is not None:
            among = among[(self.labels[among] == self.labels[box]) == same_class]
        elif not same_class:
            among = among[:0]
        ious = self.ious(box, among)
        return (int(among[ious.argmax()]), ious.max()) if ious.size and ious.max() > 0 else (None, 0.0)

    def suppresses(self, iou: Any) -> bool:
        return bool(iou > type(iou)(self.iou_threshold))


@dataclass(frozen=True)
class Finding:
    text: str  # what the result under test does
    image: int
    boxes: tuple[int, ...]  # the box, then its rival if it has one


def contests(name: str, arguments: dict[str, Any], results: Sequence[Tensor]) -> Iterator[tuple[Contest, Array]]:
    """For each image of an NMS operator's call, its candidates and those that `results` keep. Else nothing."""
    if OPERATORS[name].kind != "nms":
        return
    boxes, scores, labels = to_numpy([arguments["boxes"], arguments["scores"], arguments.get("idxs")])
    rule, outputs = (arguments["iou_threshold"], arguments.get("score_threshold")), to_numpy(results)
    if scores.ndim == 1:
        fmt = "quadrilateral" if boxes.shape[1] == 8 else arguments.get("fmt")
        geometry = Geometry(arguments.get("inclusive", False), arguments.get("unordered", False), fmt)
        yield Contest(boxes, scores, labels, *rule, geometry), outputs[0]
        return
    for image, count in enumerate(outputs[-1]):
        kept = [output[image, :count] for output in outputs[:-1]]
        if scores.ndim == 2:
            classes = None if labels is None else labels[image]
            yield Contest(boxes[image], scores[image], classes, *rule, Geometry()), kept[0]
        else:
            yield _combined(boxes[image], scores[image], rule, arguments["clip"], *kept)


def findings(
    name: str, arguments: dict[str, Any], actual: Sequence[Tensor], expected: Sequence[Tensor]
) -> Iterator[Finding]:
    """The first wrong decision in each image of an NMS operator's call."""
    pairs = zip(contests(name, arguments, actual), contests(name, arguments, expected), strict=False)
    for image, ((contest, kept), (_, wanted)) in enumerate(pairs):
        if not np.array_equal(kept, wanted):
            text, *boxes = _first_wrong_decision(contest, kept, wanted)
            where = "it" if arguments["scores"].dim() == 1 else f"in image {image} it"
            yield Finding(f"{where} {text}", image, tuple(box for box in boxes if box is not None))


def _combined(
    boxes: Array, scores: Array, rule: tuple[float, float | None], clip: bool, *kept: Array
) -> tuple[Contest, Array]:
    """A candidate is a box in a class. The operator returns their values, so look up which ones those are."""
    count, classes = scores.shape
    boxes = np.broadcast_to(boxes, (count, classes, 4)).swapaxes(0, 1).reshape(-1, 4)
    scores, labels = scores.T.reshape(-1), np.arange(classes).repeat(count)
    indices: list[int] = []
    for box, score, label in zip(*kept, strict=True):
        same = np.flatnonzero((labels == label) & (scores == score))
        same = same[np.isclose(boxes[same].clip(0, 1) if clip else boxes[same], box, equal_nan=True).all(1)]
        indices.append(next((index for index in same if index not in indices), -1))

    def name(index: int) -> str:
        return f"box {index % count} of class {index // count}"

    contest = Contest(boxes[:, [1, 0, 3, 2]], scores, labels, *rule, Geometry(unordered=True), name)
    return contest, np.array(indices, np.int64)


def _first_wrong_decision(contest: Contest, kept: Array, wanted: Array) -> tuple[str, int | None, int | None]:
    shared = min(len(kept), len(wanted))
    place = int(np.append(kept[:shared] != wanted[:shared], True).argmax())
    rank = np.argsort(best_first(contest.scores))
    if place < len(kept):
        box = int(kept[place])
        if not 0 <= box < len(rank):
            return f"returns something at place {place} that is none of the boxes", None, None
        if place == len(wanted) or rank[box] < rank[wanted[place]]:
            return _wrongly_kept(contest, box, wanted[:place])
    box, kept = int(wanted[place]), kept[(kept >= 0) & (kept < len(rank))]
    if box in kept:
        first = int(kept[place])
        scores = f"their scores are {contest.scores[first]!s} and {contest.scores[box]!s}"
        return f"puts {contest.name(first)} before {contest.name(box)}: {scores}", box, first
    return _wrongly_dropped(contest, box, kept[~(contest.scores[kept] < contest.scores[box])], int(rank[box]))


def _wrongly_kept(contest: Contest, box: int, before: Array) -> tuple[str, int, int | None]:
    if box in before:
        return f"keeps {contest.name(box)} twice", box, None
    rival, iou = contest.rival(box, before)
    if rival is not None and contest.suppresses(iou):
        reason = f"{contest.name(rival)} suppresses: their IoU is {iou!s}, above {contest.iou_threshold}"
        return f"keeps {contest.name(box)}, which {reason}", box, rival
    score, least = contest.scores[box], contest.score_threshold
    if least is not None and not score > least:
        return f"keeps {contest.name(box)}, whose score {score!s} is not above {least}", box, None
    return f"keeps {contest.name(box)}, past the limit on the number of boxes", box, None


def _wrongly_dropped(contest: Contest, box: int, better: Array, rank: int) -> tuple[str, int, int | None]:
    dropped = f"drops {contest.name(box)} (number {rank + 1} by score)"
    (rival, iou), (stranger, strangers_iou) = contest.rival(box, better), contest.rival(box, better, same_class=False)
    if rival is not None and contest.suppresses(iou):
        tie = f"their IoU is {iou!s}, and equal scores go to the lower index"
        return f"{dropped} for {contest.name(rival)}: {tie}", box, rival
    if rival is None:
        kind = "box" if contest.labels is None else "box of its class"
        text = f"{dropped}, though no better {kind} that is kept overlaps it"
    else:
        text = f"{dropped}, though its closest rival is {contest.name(rival)}"
        text += f": their IoU is {iou!s}, not above {contest.iou_threshold}"
    if stranger is not None and contest.suppresses(strangers_iou):
        text += f" (in another class, {contest.name(stranger)} has IoU {strangers_iou!s})"
    return text, box, stranger if rival is None and contest.suppresses(strangers_iou) else rival
