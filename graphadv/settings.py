"""Every setting with its default and its check. The command line reads this, so it needs no torch."""

import difflib
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, Self

from graphadv.registry import MODELS, PERTURBATIONS, TASKS, part

Rule = tuple[str, Callable[[Any], bool]]  # what is expected, and the test for it


def _real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _whole(least: int) -> Rule:
    return (
        f"an integer of at least {least}",
        lambda v: _real(v) and isinstance(v, numbers.Integral) and least <= int(v) < 2**63,
    )


def _among(*names: str | None) -> Rule:
    return ", ".join(map(repr, names)), lambda v: isinstance(v, str | None) and v in names


def _instance(what: str, attribute: str) -> Rule:
    return what, lambda v: hasattr(v, attribute) and not isinstance(v, type)


NONE = _among(None)
FLAG: Rule = "True or False", lambda v: isinstance(v, bool)
POSITIVE: Rule = "a number above 0", lambda v: _real(v) and v > 0
NOT_NEGATIVE: Rule = "a number of at least 0", lambda v: _real(v) and v >= 0
BELOW_ONE: Rule = "a number in [0, 1)", lambda v: _real(v) and 0 <= v < 1
TEXT: Rule = "a string", lambda v: isinstance(v, str)
CALLABLE: Rule = "a function", callable
_VOTES = "model='gpr' or 'gated', trained on one class for each node"
PER_EDGE = _instance("a tensor with one value for each edge", "is_sparse")


def setting(default: Any, meaning: str, *rules: Rule, only: str = "") -> Any:
    """A default of None is filled in from the presets. With `only`, it is off unless a preset names it."""
    off = False if FLAG in rules else 0.0
    return field(default=default, metadata={"meaning": meaning, "rules": rules, "only": only, "off": off})


@dataclass(frozen=True, eq=False)
class AdversarySettings:
    """What is perturbed, within what bounds, and under which loss."""

    attack: Any = setting(
        "sign",
        "projected sign steps, random corners of the ε-box, discrete flips, or FLAG",
        _among(*PERTURBATIONS, "flag"),
        ("your own perturbation", callable),
    )
    perturb: str = setting("structure", "what the adversary moves", _among("structure", "features", "both"))
    eps: Any = setting(0.5, "how far an edge's weight may move", NOT_NEGATIVE, PER_EDGE)
    bounds: str = setting(
        "uniform", "'degree' gives less of eps to edges of nodes with few edges", _among("uniform", "degree")
    )
    candidates: Any = setting(
        1.0, "absent pairs drawn for each edge; 'all' perturbs every pair", NOT_NEGATIVE, _among("all")
    )
    candidate_eps: float | None = setting(
        None, "the largest weight of an absent pair; by default eps, shrinking with n for 'all'", NOT_NEGATIVE, NONE
    )
    feature_eps: float | None = setting(
        None, "how far a feature may move, or FLAG's step; by default from the features' size", NOT_NEGATIVE, NONE
    )
    budget: float = setting(0.1, "flips for each edge, for attack='gumbel'", NOT_NEGATIVE)
    steps: int | None = setting(None, "inner steps K; by default 1, and 3 for FLAG", _whole(1), NONE)
    step_size: float | None = setting(None, "η; by default eps for one step, else 1.5 eps / steps", POSITIVE, NONE)
    cap: bool = setting(True, "keep the weights of an unweighted graph at or below 1", FLAG)
    lam: float = setting(1.0, "λ, the weight of the consistency loss; 0 trains plainly", NOT_NEGATIVE)
    loss: str | None = setting(
        None, "the consistency loss; by default 'kl', and 'l2' for regression", _among("kl", "l2", "contrastive", None)
    )
    temperature: float = setting(0.5, "below 1 sharpens the target of the KL loss", POSITIVE)
    detach: Any = setting(
        None, "take no gradient through the clean prediction; by default, unless regression", FLAG, NONE
    )
    task: str | None = setting(None, "the kind of labels; by default read from them", _among(*TASKS, None))
    seed: int = setting(0, "fixes the run bit for bit on one machine", _whole(0))
    backend: str = setting("auto", "the kernels to use", _among("auto", "cpu", "triton", "reference"))

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        known = [entry.name for entry in fields(cls)]
        for name in given.keys() - set(known):
            close = difflib.get_close_matches(name, known, n=1)
            raise ValueError(f"unknown setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        return cls(**given)

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, rules = getattr(self, entry.name), entry.metadata["rules"]
            if not any(holds(value) for _, holds in rules):
                expected = " or ".join(text for text, _ in rules)
                raise ValueError(f"{entry.name} must be {expected}, not {value!r}")
            if _real(value):  # NumPy's scalars become Python's
                plain = int(value) if isinstance(value, numbers.Integral) else float(value)
                object.__setattr__(self, entry.name, plain)
        if self.task == "regression" and self.loss == "kl":
            raise ValueError("loss='kl' compares probabilities; regression needs loss='l2'")
        if self.candidates == "all" and self.attack == "gumbel":
            raise ValueError("candidates='all' does not combine with attack='gumbel'; give a number")
        if self.loss == "contrastive" and (self.attack == "flag" or self.lam == 0):
            raise ValueError("loss='contrastive' needs a second view: lam above 0, and no attack='flag'")

    @property
    def objective(self) -> str:
        return "flag" if self.attack == "flag" else "consistency" if self.supervised else "contrastive"

    @property
    def supervised(self) -> bool:
        return self.loss != "contrastive"

    @property
    def attached(self) -> bool:
        """Perturbed edges shrink a number. To match a detached target the model grows, and the target with it."""
        return self.task == "regression" if self.detach is None else not self.detach

    @property
    def inner_steps(self) -> int:
        return 0 if self.attack == "noise" else self.steps or (3 if self.attack == "flag" else 1)

    @property
    def moves_features(self) -> bool:
        return self.lam != 0 and (self.perturb != "structure" or self.attack == "flag")

    @property
    def moves_edges(self) -> bool:
        return self.lam != 0 and self.perturb != "features" and self.attack != "flag"

    def describe(self) -> dict[str, Any]:
        """The settings as JSON values. An object, such as a module, is given by its type's name."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        plain = int | float | str | None
        return {k: v if isinstance(v, plain) else f"<{type(v).__name__}>" for k, v in values.items()}


@dataclass(frozen=True, eq=False)
class Settings(AdversarySettings):
    """The adversary's settings, and those of the model and the run."""

    model: Any = setting(
        "auto",
        "a built-in model's name, or your own module",
        _among("auto", *MODELS),
        _instance("a torch.nn.Module", "named_modules"),
    )
    eps: Any = setting(None, "how far an edge's weight may move", NOT_NEGATIVE, PER_EDGE, NONE)
    lam: Any = setting(None, "λ, the weight of the consistency loss; 0 trains plainly", NOT_NEGATIVE, NONE)
    candidates: Any = setting(None, "absent pairs drawn for each edge", NOT_NEGATIVE, _among("all", None))
    hidden: Any = setting(None, "the model's width", _whole(1), NONE)
    layers: Any = setting(None, "its depth, and the hops of a sampled block", _whole(1), NONE)
    dropout: Any = setting(None, "also on the input, if that has many columns, mostly zeros", BELOW_ONE, NONE)
    own_loss: Any = setting(None, "the part of the task's loss taken before the hops", BELOW_ONE, NONE, only=_VOTES)
    distil: Any = setting(None, "how much the MLP learns the clean prediction, in λ", NOT_NEGATIVE, NONE, only=_VOTES)
    size_prior: Any = setting(None, "add what degrees and the features' mass say of a class", FLAG, NONE, only=_VOTES)
    standardise: Any = setting(None, "take the units out of features and weights", FLAG, NONE, only="built-in models")
    calibrate: Any = setting(None, "fit the probabilities to the validation labels", FLAG, NONE, only="built-in models")
    average: Any = setting(None, "the decay of a running average of the weights", BELOW_ONE, NONE)
    batch_norm: Any = setting(None, "after each hidden layer", FLAG, NONE)
    epochs: Any = setting(None, "passes over the training data", _whole(1), NONE)
    warmup: Any = setting(None, "plain epochs before the adversary starts", _whole(0), NONE)
    ramp: Any = setting(None, "raise λ gradually after the warm-up", FLAG, NONE)
    optimizer: Any = setting(
        "Adam", "a name in torch.optim, or a function of (parameters, lr=, weight_decay=)", TEXT, CALLABLE
    )
    lr: float = setting(0.01, "the learning rate", POSITIVE)
    schedule: Any = setting(None, "of the learning rate", _among("constant", "cosine", None))
    weight_decay: Any = setting(None, "the optimiser's L2 penalty", NOT_NEGATIVE, NONE)
    metric: str | None = setting(
        None,
        "picks the best epoch; by default the data set's own, or from the task",
        _among("accuracy", "balanced_accuracy", "rocauc", "ap", "rmse", "mae", None),
    )
    undirected: Any = setting(None, "add each edge's reverse, in the returned model too", FLAG, NONE)
    inductive: bool = setting(False, "hide test nodes and their edges until evaluation", FLAG)
    fold: int = setting(0, "the column to use of masks that have several", _whole(0))
    batch_size: Any = setting(
        "auto", "graphs or labelled nodes in a mini-batch; None is always full batch", _whole(1), _among("auto", None)
    )
    fanout: int = setting(10, "neighbours drawn for each node and hop in a mini-batch", _whole(1))
    loader: Any = setting(None, "your own PyG loader of subgraphs", NONE, _instance("an iterable of Data", "__iter__"))
    precision: str = setting(
        "auto",
        "'auto' is bf16 where that is faster and as good; 'full' is the features' own type",
        _among("auto", "full", "bf16"),
    )
    device: Any = setting(None, "by default a GPU if there is one", NONE, TEXT, _instance("a torch.device", "type"))
    checkpoint: Any = setting(
        None, "a file to keep the run in, and to resume it from", NONE, TEXT, _instance("a path", "__fspath__")
    )
    callback: Any = setting(None, "called with each epoch's record", NONE, CALLABLE)
    progress: bool = setting(True, "show a progress bar", FLAG)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lam != 0 and self.warmup is not None and self.epochs and self.warmup >= self.epochs:
            raise ValueError(f"warmup={self.warmup} leaves no adversarial epoch out of epochs={self.epochs}")

    @property
    def model_type(self) -> Any:
        return part(MODELS[self.model] if isinstance(self.model, str) else "nn.wrapper:Wrapper")


# Algorithm 1 as the paper writes it: train_fast(data, **PAPER)
PAPER = MappingProxyType(
    {
        "model": "gcn",
        "standardise": False,
        "calibrate": False,
        "warmup": 0,
        "temperature": 1.0,
        "detach": False,
        "cap": False,
    }
)
