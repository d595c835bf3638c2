"""Brings the content of a file of an earlier format version up to today's."""

import math
from typing import Any

_GPR_ONLY = ("votes", "vote_size", "vote_dropout", "own_loss", "distil", "size_prior", "standardise")


def migrated(content: dict[str, Any], kind: str, version: int) -> dict[str, Any]:
    settings = content["settings" if kind == "result" else "identity"]
    if version < 2:
        settings |= {"own_loss": 0.0, "size_prior": False, "standardise": False, "average": 0.0}
        if kind == "checkpoint":
            content |= {"recipe": {"blueprint": {}}, "average": ([], 0)}
    if version < 3:
        settings |= {"distil": 0.0, "ramp": False}
    if version < 4:
        settings["calibrate"] = False
        config = content.pop("blueprint") if kind == "result" else content.pop("recipe")["blueprint"]
        if config is not None and settings["model"] in ("gpr", "gated"):
            config = {"vote_size": 1.0, "vote_dropout": 0.0, "adjusted": False} | config
        elif config is not None:
            config = {name: value for name, value in config.items() if name not in _GPR_ONLY}
        content["config"] = None if config is None else config | {"weight_unit": 1.0, "raw_units": True}
        if {"vocabulary", "directed"} <= content.get("notes", {}).keys():
            content["notes"] = _table_notes(**content["notes"])
        if kind == "result":
            record = {name: settings[name] for name in ("task", "metric", "fold", "seed", "undirected")}
            record |= {"split": None, "classes": None, "fingerprints": None, "attr_is_weight": False}
            content["record"] = record | {"test": content["metrics"].get("test")}
        if kind == "checkpoint":
            content["defaulted"] = [name for name, value in settings.items() if not str(value).startswith("<")]
            turn = math.pi * (len(content["history"]) - 1) / settings["epochs"] * (settings["schedule"] == "cosine")
            for group in content["optimizer"]["param_groups"]:
                group["initial_lr"] = group["lr"] * 2 / (1 + math.cos(turn))
    return content


def _table_notes(vocabulary: dict[str, Any], directed: bool, **others: Any) -> dict[str, Any]:
    """Before version 4, every feature was a number, and each later table of edges could decide its own direction."""
    features = [{"column": name, "thousands_points": False} for name in vocabulary["features"]]
    unlabelled = [] if vocabulary["unlabelled"] is None else [vocabulary["unlabelled"]]
    vocabulary = vocabulary | {"features": features, "unlabelled": unlabelled}
    return others | {"vocabulary": vocabulary, "undirected_if_listed_once": not directed}
