"""One call of an operator, and what can be said about two answers to it."""

from dataclasses import dataclass
from typing import Any

import torch

from tritonops._core.tensors import map_tensors, moved, tensors_in
from tritonops._core.wrapper import OPERATORS, Kind, Operator
from tritonops.diagnostics.agreement import difference, largest_magnitude
from tritonops.diagnostics.nms_findings import findings


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]  # in the operator's order

    @classmethod
    def of(cls, operator: Operator[..., Any], args: list[Any]) -> "Call":
        return cls(operator.name, dict(zip(operator.parameters, args, strict=True)))

    @property
    def args(self) -> list[Any]:
        return list(self.arguments.values())

    @property
    def kind(self) -> Kind:
        return OPERATORS[self.name].kind

    @property
    def is_backward(self) -> bool:
        return self.kind == "backward"

    @property
    def least_scale(self) -> float:
        """A gradient is linear in the upstream one. Judged on a scale of 1, that of a mean loss could be anything."""
        return largest_magnitude(self.args[0]) if self.is_backward else 1.0

    def on_reference(self) -> Any:
        return OPERATORS[self.name].on_reference(self.args)

    def disagreement(self, actual: Any, expected: Any) -> str | None:
        """How the kernel's answer differs from the reference's, if it does."""
        results, wanted = tensors_in(actual), tensors_in(expected)
        if len(results) != len(wanted):
            return f"it has {len(results)} outputs, expected {len(wanted)}"
        if self.is_backward and not self.args[0].isfinite().all():
            # A loss scale has overflowed. Whether infinities then add up to one or to NaN depends on their order.
            results, wanted = map_tensors(lambda t: t.where(t.isfinite(), torch.nan), (results, wanted))
        least_scale = self.least_scale
        for place, (got, want) in enumerate(zip(results, wanted, strict=True)):
            if found := difference(got, want, least_scale, rounded_once=True):
                reasons = [finding.text for finding in findings(self.name, self.arguments, results, wanted)]
                return "\n".join([f"output {place} {found.text}", *reasons[:1]])
        return None

    def fault(self, actual: Any) -> str | None:
        """How `actual` differs from the reference's answer, with the operator's name."""
        problem = self.disagreement(moved(actual, "cpu"), self.on_reference())
        return problem and f"{self.name}: {problem}"

    def copy(self) -> "Call":
        """On the CPU, and safe from whatever happens to the arguments later."""
        return Call(self.name, moved(self.arguments, "cpu", copy=True))

    def has_odd_rois(self) -> bool:
        """Whether it pools RoIs of which any is padding or gives NaN."""
        return self.kind == "roi" and bool(self.stray_roi() or (self.args[1][:, 0] < 0).any())

    def stray_roi(self) -> str | None:
        """Names the first RoI that gives NaN, which the operators can't do without a sync."""
        if self.kind != "roi":
            return None
        images, rois = len(tensors_in(self.args[0])[0]), self.args[1]
        stray = ~(rois[:, 0] < 0) & (~(rois[:, 0].double() < images) | ~torch.isfinite(rois).all(1))
        if not stray.any():
            return None
        first = int(stray.nonzero()[0])
        fault = "is not finite" if not rois[first].isfinite().all() else f"is past the batch of {images}"
        return f"RoI {first}, {rois[first].tolist()}, {fault} and gives NaN ({int(stray.sum())} such of {len(rois)})"
