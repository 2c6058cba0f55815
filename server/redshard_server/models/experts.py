"""A feed-forward part in which each token visits a few of many experts.

Ranks split the inner width of every expert, so that each has equal work whatever is chosen.
"""

from functools import partial

from torch import Tensor

from redshard_kernels.experts import Mixture
from redshard_kernels.linear import Linear
from redshard_server.models.base import ForwardBatch
from redshard_server.models.config_file import Experts
from redshard_server.models.layers import FeedForward, Part, Scope
from redshard_server.models.place import Span


def feed_forward(scope: Scope, layer: str, index: int) -> Part:
    experts = scope.config.experts
    if experts and index in experts.layers:
        return (WithSharedExpert if experts.shared else RoutedFeedForward)(scope, layer, experts)
    return FeedForward(scope, layer, index)


class RoutedFeedForward(Part):
    def __init__(self, scope: Scope, layer: str, experts: Experts) -> None:
        config, weights = scope.config, scope.weights
        self.scope, self.norm = scope, scope.norm(f"{layer}.post_attention_layernorm")
        name, projections = f"{layer}.mlp", ("gate_proj", "up_proj", "down_proj")
        if weights.has(f"{layer}.block_sparse_moe.gate.weight"):
            name, projections = f"{layer}.block_sparse_moe", ("w1", "w3", "w2")
        rows = [(f"{name}.{'router' if config.oss_experts else 'gate'}", Span.all(experts.total))]
        router = weights.linear(rows, scope.hidden, config.mlp_bias, quantize=False)
        gate_up, down = _matrices(scope, f"{name}.experts", experts, projections)
        self.mixture = Mixture(
            router, gate_up, down, experts.chosen, experts.normalised, config.gate
        )

    @property
    def step_bytes(self) -> int:
        return super().step_bytes + self.mixture.step_bytes

    def forward(self, batch: ForwardBatch, x: Tensor) -> None:
        experts = self.scope.ops.experts
        gated, routes = experts.gated(x, self.norm, self.mixture, batch.used)
        with self.scope.place.adding_to(x):
            experts.add(gated, routes, self.mixture, x)


class WithSharedExpert(RoutedFeedForward):
    """Every token also visits one more expert, whose share is the sigmoid of its own logit."""

    def __init__(self, scope: Scope, layer: str, experts: Experts) -> None:
        super().__init__(scope, layer, experts)
        weights, hidden, name = scope.weights, scope.hidden, f"{layer}.mlp.shared_expert"
        inner = scope.place.share(experts.shared, weights.unit)
        self.logit = weights.linear([(f"{name}_gate", Span.all(1))], hidden, quantize=False)
        self.gate_up = weights.linear([(f"{name}.{p}_proj", inner) for p in ("gate", "up")], hidden)
        self.down = weights.linear([(f"{name}.down_proj", hidden)], inner)

    def forward(self, batch: ForwardBatch, x: Tensor) -> None:
        ops = self.scope.ops
        gated, routes = ops.experts.gated(x, self.norm, self.mixture, batch.used)
        shared = ops.project_gated(x, self.norm, self.gate_up, self.mixture.gate)
        shared *= ops.project(x, self.norm, self.logit).sigmoid_()
        with self.scope.place.adding_to(x):
            ops.experts.add(gated, routes, self.mixture, x)
            ops.project_add(shared, self.down, x)


def _matrices(
    scope: Scope, name: str, experts: Experts, projections: tuple[str, str, str]
) -> tuple[Linear, Linear]:
    """A checkpoint has either one tensor for all experts, or a module for each."""
    weights, hidden, total = scope.weights, scope.hidden, experts.total
    inner, oss = scope.place.share(experts.inner, weights.unit), scope.config.oss_experts
    if oss or weights.has(f"{name}.down_proj"):
        stacked = partial(weights.experts, bias=scope.config.mlp_bias, transposed=oss)
        return (
            stacked(f"{name}.gate_up_proj", total, inner, hidden, halves=not oss, interleaved=oss),
            stacked(f"{name}.down_proj", total, hidden, inner),
        )
    *gate_up, down = projections
    each = partial(weights.linear, experts=total)
    return (
        each([(f"{name}.{n}.{p}", inner) for n in range(total) for p in gate_up], hidden),
        each([(f"{name}.{n}.{down}", hidden) for n in range(total)], inner),
    )
