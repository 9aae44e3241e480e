"""The criteria of the DETRs that match by boxes. Each gives the loss dict of the `forward` that it stands for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tritonops._core.torch_private import hidden_from_dynamo
from tritonops.patches.transformers import _matching
from tritonops.patches.transformers._layers import Losses, Matched, Outputs, by_layer, stacks, widened
from tritonops.patches.transformers._targets import Annotations, Targets, count_under_accelerate, count_under_torch

Term = Callable[[Any, Matched], Losses]


@dataclass(frozen=True)
class Criterion:
    """A family's `terms`, by their names in its criterion's `losses`; and how its matcher costs a class."""

    terms: Mapping[str, Term]
    class_cost: Callable[[Any], dict[str, Any]]

    def losses(self, criterion: Any, batch: Matched) -> Losses:
        terms = (self.terms[name] for name in criterion.losses if name != "masks")
        return {name: loss for term in terms for name, loss in term(criterion, batch).items()}

    def match(
        self, criterion: Any, layers: Mapping[str, Outputs], targets: Targets, count: Callable[[], Tensor | int],
        groups: int = 1,
    ) -> list[Matched]:  # fmt: skip
        matcher, stacked = criterion.matcher, stacks(layers)
        options = self.class_cost(matcher)
        owned = [
            _matching.by_boxes(matcher, stack.logits, widened(stack.boxes), targets, groups, **options)
            for stack in stacked
        ]
        objects = count()  # only now: if a refusal above sends the call to Transformers, it counts with the others
        return [Matched(stack, targets, slots, objects, groups) for stack, slots in zip(stacked, owned, strict=True)]


# None is compiled, since its shapes change with every batch.
@hidden_from_dynamo
def detr(family: Criterion, self: Any, outputs: Outputs, targets: Annotations) -> Losses:
    layers, padded = named_layers(outputs, "_"), Targets.of(targets, outputs["logits"].shape[-1])
    batches = family.match(self, layers, padded, lambda: count_under_accelerate(padded.total, padded.device))
    losses = [family.losses(self, batch) for batch in batches]
    if "masks" in self.losses:
        losses[0] |= _last_layers_masks(self, batches[0], targets)
    return loss_dict(layers, batches, losses)


@hidden_from_dynamo
def rt_detr(family: Criterion, self: Any, outputs: Outputs, targets: Annotations) -> Losses:
    layers, padded = named_layers(outputs, "_aux_"), Targets.of(targets, outputs["logits"].shape[-1])
    count = max(padded.total, 1)
    batches = family.match(self, layers, padded, lambda: count)
    denoising = {f"_dn_{index}": layer for index, layer in enumerate(outputs.get("dn_auxiliary_outputs", ()))}
    for stack in stacks(denoising):
        meta = outputs["denoising_meta_values"]
        owned = _matching.by_denoising(meta, stack.logits.shape[2], padded)
        batches.append(Matched(stack, padded, owned, count * meta["dn_num_group"], None))
    weights = self.weight_dict
    losses = [
        {name: loss * weights[name] for name, loss in family.losses(self, batch).items() if name in weights}
        for batch in batches
    ]
    return loss_dict(layers | denoising, batches, losses)


@hidden_from_dynamo
def lw_detr(family: Criterion, self: Any, outputs: Outputs, targets: Annotations) -> Losses:
    layers, groups = layers_and_groups(self, outputs)
    padded = Targets.of(targets, outputs["logits"].shape[-1])
    batches = family.match(
        self, layers, padded, lambda: count_under_torch(groups * padded.total, padded.device), groups
    )
    return loss_dict(layers, batches, [family.losses(self, batch) for batch in batches])


def named_layers(outputs: Outputs, prefix: str) -> dict[str, Outputs]:
    return {"": outputs} | {
        f"{prefix}{index}": layer for index, layer in enumerate(outputs.get("auxiliary_outputs", ()))
    }


def layers_and_groups(criterion: Any, outputs: Outputs) -> tuple[dict[str, Outputs], int]:
    """Of LW-DETR and RF-DETR."""
    encoder = {"_enc": outputs["enc_outputs"]} if "enc_outputs" in outputs else {}
    return named_layers(outputs, "_") | encoder, criterion.group_detr if criterion.training else 1


def loss_dict(suffixes: Iterable[str], batches: Sequence[Matched], losses: Sequence[Losses]) -> Losses:
    layers: dict[str, Losses] = {}
    for batch, terms in zip(batches, losses, strict=True):
        layers |= by_layer(batch.suffixes, terms)
    return {name: loss for suffix in suffixes for name, loss in layers[suffix].items()}


def _last_layers_masks(criterion: Any, batch: Matched, annotations: Annotations) -> Losses:
    """Transformers' own method makes no sync if the pairs are on the device."""
    queries, slots = _matching.pairs_by_image(batch.owned[0], batch.targets)
    pairs = [(queries[image, :size], slots[image, :size]) for image, size in enumerate(batch.targets.sizes)]
    losses = criterion.loss_masks(batch.layers[0], annotations, pairs, batch.count)
    return {name: loss[None] for name, loss in losses.items()}
