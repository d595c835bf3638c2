"""The built-in models."""

from graphadv.models.builtin import Blueprint, BuiltIn
from graphadv.models.gpr import GPR
from graphadv.models.stack import Stack


def build(plan: Blueprint) -> BuiltIn:
    return GPR(plan) if plan.model in ("gpr", "gated") else Stack(plan)
