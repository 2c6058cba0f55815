"""Opens a checkpoint with Transformers, and refuses one that would not run correctly."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from redshard_kernels.twins import TorchOps
from redshard_router.settings import Settings, StartupError
from redshard_router.text.files import read_config
from redshard_server.models.config import ModelConfig
from redshard_server.models.formats.stored import FLOATS, open_checkpoint
from redshard_server.models.generic import probe
from redshard_server.models.generic.interface import Unsuitable
from redshard_server.models.generic.model import TransformersModel
from redshard_server.models.generic.shortcuts import take_shortcuts
from redshard_server.models.generic.survey import survey
from redshard_server.models.place import Place

log = logging.getLogger(__name__)

_UNSTATED_LENGTH = 2048
_UNQUANTISED = "only the native families can be quantised"
_LAYER_TYPES = {"full_attention", "sliding_attention"}


class TransformersCheckpoint:
    def __init__(self, folder: Path, settings: Settings) -> None:
        raw = read_config(folder / "config.json")
        self.folder, self.trust = folder, settings.trust_remote_code
        self.name = raw.get("model_type")
        with self._refusing():
            _check_request(raw, settings)
            _check_floats(folder)
            self.file = AutoConfig.from_pretrained(folder, trust_remote_code=self.trust)
            self.auto = _auto_class(self.file, self.trust)
            text = self.file.get_text_config()
            if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
                raise Unsuitable(f"it has layers of type {', '.join(sorted(others))}")
            with torch.device("meta"):
                empty = self.auto.from_config(
                    copy.deepcopy(self.file),
                    trust_remote_code=self.trust,
                    attn_implementation="eager",
                    dtype=torch.bfloat16,
                )
            length = _length(text)
            self.survey = survey(empty.eval(), length)
        self.config = ModelConfig(
            vocab=self.survey.vocab,
            hidden=self.survey.hidden,
            heads=self.survey.heads,
            windows=self.survey.windows,
            max_length=length,
            dtype=str(self.file.dtype or text.dtype).removeprefix("torch."),
            plain_softmax=self.survey.plain_softmax,
        )

    def declare(
        self,
        config: ModelConfig,
        dtype: torch.dtype,
        device: torch.device,
        ops: TorchOps,
        place: Place,
    ) -> TransformersModel:
        with self._refusing():
            if place.ranks * place.stages > 1:
                raise Unsuitable("only the native families can be sharded")
            network = self._load(dtype).to(device)
            tokens = probe.probe_tokens(config.vocab, device)
            expected = probe.plain_logits(network, tokens)
            model = TransformersModel(config, network, self.survey, dtype, ops)
            probe.check_packing(model, tokens, expected)
            if device.type == "cuda":
                model.capturable = not probe.waits_for_device(model)
                if not model.capturable:
                    log.info("No graphs are used, as the model's code waits for the GPU")
            take_shortcuts(network, ops, dtype)
        return model

    def _load(self, dtype: torch.dtype) -> Any:
        network, report = self.auto.from_pretrained(
            self.folder,
            config=copy.deepcopy(self.file),
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=self.trust,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        # Transformers would make these up.
        if lacking := {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}:
            raise Unsuitable(f"the checkpoint has no weights of the right shape for {min(lacking)}")
        return network

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A model's code can raise anything.
            reason = str(error).strip().partition("\n")[0]
            if not isinstance(error, Unsuitable | StartupError):
                reason = f"{type(error).__name__}: {reason}"
            raise StartupError(
                f"model_type {self.name!r} cannot run through Transformers: {reason}"
            ) from error


def _check_request(raw: dict[str, Any], settings: Settings) -> None:
    if raw.get("model_type") not in transformers.CONFIG_MAPPING:
        if "auto_map" not in raw:
            raise Unsuitable(f"version {transformers.__version__} does not know it")
        if not settings.trust_remote_code:
            raise Unsuitable("it needs its own code, which runs only with --trust-remote-code")
    if raw.get("quantization_config") or settings.quantize:
        raise Unsuitable(_UNQUANTISED)
    if settings.lora_modules or settings.allow_runtime_lora_updating:
        raise Unsuitable("only the native families take adapters")


def _check_floats(folder: Path) -> None:
    """Not every quantiser says so where Transformers looks, which would take codes for weights."""
    for name, tensor in open_checkpoint(folder, optional=True).items():
        if name.endswith("weight") and tensor.dtype not in FLOATS:
            raise Unsuitable(f"{name} is stored as {tensor.dtype}, and {_UNQUANTISED}")


def _auto_class(file: Any, trust: bool) -> Any:
    if not file.is_encoder_decoder:
        own_code = trust and "AutoModelForCausalLM" in getattr(file, "auto_map", ())
        if own_code or type(file) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
        if type(file) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise Unsuitable("it is not a causal language model")


def _length(text: Any) -> int:
    """Past its first length, a RoPE that adapts would do so to the longest request of a step.

    For dynamic RoPE, that is the stated length.
    """
    length: int = getattr(text, "max_position_embeddings", None) or _UNSTATED_LENGTH
    given = getattr(text, "rope_parameters", None) or {}
    for rope in (given, *given.values()):
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            length = min(length, rope["original_max_position_embeddings"])
            log.warning("The context is cut to %d tokens, where long RoPE would begin", length)
    return length
