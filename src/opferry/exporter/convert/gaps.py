"""The operators that conversion could not serve, and the findings that explain them."""

from dataclasses import dataclass

import torch

from opferry.comparing.report import Finding, one_line, root_cause, summary
from opferry.compat.operators import OpOverload
from opferry.exporter.convert.fallback import operator_of
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.registry import CUSTOM_OPS


class RuleError(Exception):
    """One of our own rules raised. The exception that it raised is the cause."""

    def __init__(self, operator: object, error: Exception, called: origin.Origin) -> None:
        super().__init__(f"opferry's own rule for {operator} raised {summary(error)}")
        self.__cause__, self.called = error, called

    def finding(self) -> Finding:
        return Finding("translate", *self.called, str(self), advice.OUR_BUG, self.__cause__)


@dataclass
class Gap:
    """A node with no standard translation."""

    node: torch.fx.Node
    is_complex: bool
    error: Exception | None  # Why its decomposition or translation failed, if it has one.
    refusal: Exception | None = None  # Why it cannot fall back either.

    def finding(self) -> Finding:
        target, error = operator_of(self.node), self.error
        if isinstance(error, RuleError):
            return error.finding()
        if error is None:
            message = f"No ONNX translation for {target}{' on complex values' * self.is_complex}."
        else:
            message = f"Translating {target} failed: {one_line(root_cause(error))}"
        if self.refusal is not None:
            message += f" It cannot fall back: {one_line(self.refusal)}"
        name = f"torch.ops.{target}" if isinstance(target, OpOverload) else str(target)
        fix = advice.no_translation(name, can_fall_back=self.refusal is None)
        if origin.name_of(target) in CUSTOM_OPS and self.refusal is None:
            fix = advice.CUSTOM_OP_WITHOUT_ONNX
        called = origin.origin_of(self.node)
        return Finding("translate", *called, message, fix, error or self.refusal)
