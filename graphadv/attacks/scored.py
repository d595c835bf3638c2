"""Which nodes or graphs `evaluate` scores. Unless told otherwise, they are those that the model's own run scored."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphadv.attacks.victim import Victim
from graphadv.data.dataset import Dataset
from graphadv.data.split import PARTS, drawn_split
from graphadv.torch_private import frozen


def scored_nodes(
    dataset: Dataset, part: str, record: dict[str, Any] | None, victim_of: Callable[[Tensor], Victim]
) -> Tensor:
    """`record` is what the model knows of its training, or None if the caller has named the split."""
    split, own = dataset.split, record and record["split"]
    if record and own and record["fingerprints"] == dataset.fingerprints:
        split = own
    elif record and not own and not split:
        split = _drawn_again(dataset, record, victim_of)
    if not split:
        raise ValueError(
            "data has no split, and the model does not know one for these labels, so training nodes might be "
            "scored; pass nodes= or split="
        )
    if part not in split or not len(ids := split[part][dataset.has_label[split[part]]]):
        raise ValueError(f"nodes={part!r} selects no labelled node")
    same_labels = record and own and record["fingerprints"][0] == dataset.fingerprints[0]
    if same_labels and part != "train" and (seen := int(torch.isin(ids, own["train"]).sum())):  # type: ignore[index]
        raise ValueError(
            f"the model was trained on {seen} of the data's {part} nodes; to score them, pass them as nodes="
        )
    return ids


def _drawn_again(dataset: Dataset, record: dict[str, Any], victim_of: Callable[[Tensor], Victim]) -> dict[str, Tensor]:
    """The split of a file from before results knew theirs. It is the right one if it gives the stored test score."""
    split = drawn_split(dataset.has_label, record["seed"])
    if "test" in record and len(split["test"]):
        with frozen((victim := victim_of(split["test"])).model):
            if abs(victim.score(victim.edges) - record["test"]) > 1e-6:
                raise ValueError("the model's file does not hold its split, and data has none; pass nodes= or split=")
    return split


def seen_in_training(dataset: Dataset, scored: Tensor, record: dict[str, Any]) -> dict[str, int] | None:
    """None unless these are the labels that the model was trained with."""
    if not record.get("split") or record["fingerprints"][0] != dataset.fingerprints[0]:
        return None
    return parts_played(scored, record["split"], record.get("inductive", False), dataset.graph_level)


def parts_played(scored: Tensor, split: dict[str, Tensor], inductive: bool, graph_level: bool) -> dict[str, int]:
    """How many of the scored rows played each part in training. Only inductive training hides test nodes."""
    train, valid, test = (int(torch.isin(scored, split[part]).sum()) for part in PARTS)
    others = len(scored) - train - valid
    unseen = others if graph_level else test * inductive
    return {"train": train, "valid": valid, "unlabelled": others - unseen, "unseen": unseen}
