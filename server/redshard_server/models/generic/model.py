"""A Transformers model as a `Model`. It sees a step as one sequence, with our positions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from redshard_kernels.twins import TorchOps
from redshard_server.models.base import ForwardBatch
from redshard_server.models.config import ModelConfig
from redshard_server.models.generic.interface import softmax, use_attention
from redshard_server.models.generic.survey import Survey
from redshard_server.models.place import Place, Span

_NAME = "redshard"


class TransformersModel:
    state_floats = 0

    def __init__(
        self,
        config: ModelConfig,
        network: PreTrainedModel,
        survey: Survey,
        dtype: torch.dtype,
        ops: TorchOps,
    ) -> None:
        self.config, self.network, self.ops, self.place = config, network, ops, Place()
        self.dtype, self.device = dtype, network.device
        self.heads, self.windows = config.heads, config.windows
        self.vocabulary = Span.all(config.vocab)
        self.capturable = False
        self._body, self._output = network.get_submodule(survey.body), survey.output
        self._rope = torch.empty(config.max_length, 0, device=self.device)  # the model turns heads
        use_attention(network, _NAME)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.network.parameters())

    @property
    def step_bytes(self) -> int:
        """Too many, for a mixture of experts."""
        return self.weight_bytes

    def fill(self) -> None:
        """Transformers has read the weights: it changes torch's defaults meanwhile, so no other
        thread could have run a step."""

    def arrange(self) -> None:
        """The model's own code multiplies its weights, so they keep their layout."""

    def forward(self, batch: ForwardBatch, x: Tensor) -> None:
        layers = iter(batch.layers)

        def attend(
            _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *mask: None, **options: Any
        ) -> tuple[Tensor, None]:
            layer = next(layers)
            parts = [self._by_token(heads, x.dtype) for heads in (query, key, value)]
            qkv = torch.cat(parts, dim=1).flatten(1).contiguous()
            q = self.ops.rope_and_cache(qkv, None, self._rope, layer.inputs, layer.cache)
            out = layer.attend(q.contiguous(), softmax(query, options)).view(1, *q.shape)
            return out[..., : value.shape[-1]].to(value.dtype).contiguous(), None

        AttentionInterface.register(_NAME, attend)
        tokens, positions = batch.tokens.long()[None], batch.positions.long()[None]
        out = self._body(input_ids=tokens, position_ids=positions, use_cache=False)
        x.copy_(out.last_hidden_state[0])

    def logits(self, x: Tensor) -> Tensor:
        """Runs the whole model around a body that only returns `x`, so that whatever it does
        before and after its last product, such as scaling or a soft cap, is done."""
        self._body.forward = lambda *_, **__: self._output(last_hidden_state=x[None])
        try:
            tokens = x.new_zeros(1, len(x), dtype=torch.long)
            logits: Tensor = self.network(input_ids=tokens, use_cache=False).logits
        finally:
            del self._body.forward
        return logits[0].contiguous()

    def _by_token(self, heads: Tensor, dtype: torch.dtype) -> Tensor:
        heads, short = heads[0].transpose(0, 1).to(dtype), self.heads.size - heads.shape[-1]
        return F.pad(heads, (0, short)) if short else heads
