"""The figures of `Comparison.plot`. In each argument the first key is the reference's."""

import textwrap
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from tritonops.diagnostics.agreement import difference, largest_magnitude
from tritonops.diagnostics.nms_findings import Array, Contest, Finding

PANEL = 4.0  # inches
AGREED, EXTRA, MISSING, RIVAL = "#00b8d9", "#ff2d55", "#ffab00", "#36e36b"
NOT_FINITE = "magenta"
MAX_ROWS = 8


def kept_boxes(
    kept: dict[str, list[tuple[Contest, Array]]], findings: dict[str, list[Finding]], backdrop: Any
) -> Figure:
    """The boxes that each keeps in one image: the first in which any differs. Higher scores get thicker lines."""
    image = min((finding.image for found in findings.values() for finding in found), default=0)
    contest, wanted = kept["reference"][image]
    figure, (panels,) = _grid(1, len(kept))
    everything = contest.outlines(np.arange(len(contest.boxes))).reshape(-1, 2)
    everything = everything[np.isfinite(everything).all(1)]
    scores = np.nan_to_num(contest.scores.astype(float), posinf=0, neginf=0)
    widths = np.interp(scores, (scores.min(initial=0), scores.max(initial=0)), (0.4, 2.2))
    for axes, (title, images) in zip(panels, kept.items(), strict=True):
        own = images[image][1] if image < len(images) else wanted[:0]
        own = own[(own >= 0) & (own < len(contest.boxes))]
        agreed = np.intersect1d(own, wanted)
        _outline(
            axes, contest, agreed, AGREED, widths[agreed], label="kept" if title == "reference" else "kept by both"
        )
        _outline(axes, contest, np.setdiff1d(own, wanted), EXTRA, label="only here")
        _outline(axes, contest, np.setdiff1d(wanted, own), MISSING, label="missing", linestyles="dashed")
        for finding in (finding for finding in findings.get(title, []) if finding.image == image):
            colours = EXTRA if set(finding.boxes[:1]) <= set(own) else MISSING, RIVAL
            for corner, (box, colour) in enumerate(zip(finding.boxes, colours, strict=False)):
                _outline(axes, contest, np.array([box]), colour, (4, 1.8)[corner], label=(None, "its rival")[corner])
                tag = {"facecolor": colour, "edgecolor": "none", "pad": 1.5}
                place, side = contest.outlines(np.array([box]))[0, 2 * corner], ("left", "right")[corner]
                axes.annotate(contest.name(box), place, ha=side, fontsize=8, bbox=tag, annotation_clip=False)
            axes.set_xlabel(textwrap.fill(finding.text, 56), fontsize=9)
        if backdrop is None:
            axes.update_datalim(everything)
            axes.autoscale_view()
            axes.invert_yaxis()
            axes.set_aspect("equal")
        else:
            axes.imshow(np.asarray(backdrop), alpha=0.75)
            axes.set(xticks=[], yticks=[])
        if axes.get_legend_handles_labels()[0]:
            handles = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
            axes.legend(handles.values(), handles, fontsize=8, loc="upper right")
        axes.set_title(f"{title}: {len(own)} of {len(contest.boxes)} kept")
    return figure


def meshes(outputs: dict[str, Any], differences: dict[str, list[str]]) -> Figure:
    """Each one's mesh of one volume: the first in which any differs."""
    reference = outputs["reference"]
    wrong = (
        volume
        for volume in range(len(reference[0]))
        for result in outputs.values()
        for part, expected in zip(result, reference, strict=True)
        if volume < len(part) and difference(part[volume], expected[volume])
    )
    volume = next(wrong, 0)
    figure, (panels,) = _grid(1, len(outputs), projection="3d")
    for axes, (title, (vertices, faces)) in zip(panels, outputs.items(), strict=True):
        points, triangles = vertices[volume].double().numpy(), faces[volume].numpy()
        drawable = triangles[((triangles >= 0) & (triangles < len(points))).all(1)]
        if len(drawable):
            colour = EXTRA if differences.get(title) else AGREED
            x, y, z = points.T
            axes.plot_trisurf(x, y, z, triangles=drawable, color=colour, edgecolor="#0004", linewidth=0.2)
            axes.set_aspect("equal")
            verdict = "DIFFERS" if differences.get(title) else "agrees" if title in differences else "the standard"
            axes.legend([Patch(color=colour)], [verdict], fontsize=8)
        axes.locator_params(nbins=3)
        axes.set(
            title=f"{title}\n{len(points):,} vertices, {len(triangles):,} faces", xlabel="x", ylabel="y", zlabel="z"
        )
    return figure


def heat_maps(tensors: dict[str, dict[str, Tensor]]) -> Figure:
    """A row for each output and gradient: a plane of the reference's, and how far each other is from it there."""
    reference = {row: tensor for row, tensor in tensors["reference"].items() if tensor.numel()}
    if not reference:
        raise ValueError("there is nothing to plot: the call returned no elements")
    columns = [own for title, own in tensors.items() if title != "reference"] or [reference]
    rows = [row for row in reference if row.startswith("output") or any(row in own for own in columns)][:MAX_ROWS]
    figure, panels = _grid(len(rows), len(tensors), height=0.75)
    for row, line in zip(rows, panels, strict=True):
        expected = reference[row]
        others = {title: own.get(row) for title, own in tensors.items() if title != "reference"}
        plane = _telling_plane(expected, [t for t in others.values() if t is not None and t.shape == expected.shape])
        place = f"[{', '.join(map(str, plane))}]" if plane else ""
        _heat_map(line[0], expected[plane].double(), f"reference\n{row}{place}", "viridis")
        for axes, (title, actual) in zip(line[1:], others.items(), strict=True):
            if actual is None or actual.shape != expected.shape:
                absent = "no gradient" if row.startswith("gradient") else "missing"
                axes.set_title(f"{title}\n{absent if actual is None else f'has shape {list(actual.shape)}'}")
                axes.set_axis_off()
                continue
            got, want = actual[plane].double(), expected[plane].double()
            error = (got - want).abs().masked_fill((got == want) | (got.isnan() & want.isnan()), 0)
            verdict, colours = ("DIFFERS", "Reds") if difference(actual, expected) else ("agrees", "Blues")
            _heat_map(axes, error, f"{title} {verdict}\nabsolute error", colours, 0, largest_magnitude(error) or 1)
    return figure


def _grid(rows: int, columns: int, height: float = 1.0, **options: Any) -> tuple[Figure, Any]:
    size = PANEL * columns, PANEL * height * rows
    figure, panels = plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained", subplot_kw=options)
    return figure, panels


def _outline(axes: Any, contest: Contest, boxes: Array, colour: str, width: Any = 1.2, **options: Any) -> None:
    if len(boxes):
        shapes = PolyCollection(list(contest.outlines(boxes)), facecolors="none", edgecolors=colour, **options)
        shapes.set_linewidth(width)
        axes.add_collection(shapes, autolim=False)


def _telling_plane(expected: Tensor, others: list[Tensor]) -> tuple[int, ...]:
    """The leading indices of the first difference, or else of the largest magnitude."""
    for actual in others:
        if (found := difference(actual, expected)) and found.index:
            return found.index[:-2]
    peak = int(expected.double().nan_to_num(0, 0, 0).abs().argmax())
    return tuple(map(int, np.unravel_index(peak, expected.shape)))[:-2]


def _heat_map(axes: Any, values: Tensor, title: str, colours: str, low: Any = None, high: Any = None) -> None:
    scale = plt.get_cmap(colours).with_extremes(bad=NOT_FINITE)
    picture = axes.imshow(
        np.atleast_2d(values.numpy()), scale, vmin=low, vmax=high, aspect="auto", interpolation="none"
    )
    axes.figure.colorbar(picture, ax=axes)
    if not values.isfinite().all():
        axes.legend([Patch(color=NOT_FINITE)], ["not finite"], fontsize=8, loc="upper right")
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.set_title(title, fontsize=10)
