"""A model that cinch trained, for `transformers`. The files beside this one hold the model itself.

`config.cinch` has the settings of cinch's `model` section that have no usual name.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

# Some versions of `transformers` copy only the files that this one imports itself.
from .cinch_designs import DESIGNS  # noqa: F401
from .cinch_layers import Context
from .cinch_model import Decoder
from .cinch_settings import Settings, read_settings

# Its name changed within transformers 5.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class CinchConfig(PretrainedConfig):
    model_type = "cinch"
    keys_to_ignore_at_inference = [CACHE]

    def settings(self) -> Settings:
        usual = {
            "vocab": self.vocab_size,
            "width": self.hidden_size,
            "inners": self.intermediate_sizes,
            "attention_shapes": getattr(self, "attention_shapes", []),
            "norm_eps": self.rms_norm_eps,
            "rope_theta": getattr(self, "rope_theta", 0),
            "tie_embeddings": self.tie_word_embeddings,
        }
        return read_settings(usual | self.cinch)


def make_context(embedding: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None) -> Context:
    """`mask` is [batch, keys] and zero at padding, where the keys are the cached tokens and then the new ones."""
    past, tokens = 0 if cache is None else cache.get_seq_length(), embedding.shape[1]
    if positions is None and mask is None:
        positions = torch.arange(past, past + tokens, device=embedding.device)
    elif positions is None and mask is not None:
        positions = mask.long().cumsum(-1)[:, -tokens:] - 1
    return Context(embedding.dtype, positions, None if mask is None else mask.bool(), cache)


class CinchForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = CinchConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Layer"]
    _supports_sdpa = True
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: CinchConfig) -> None:
        super().__init__(config)
        self.model = Decoder(config.settings())
        self.lm_head = nn.Linear(self.model.head_width, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        past_key_values: Cache | None = None,
        output_hidden_states: bool | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """The loss is the cross-entropy alone. The hidden states are the embedding, each layer's output but the last,
        in that layer's width, and what the head reads."""
        settings = self.model.settings
        cache = past_key_values if cache is None else cache
        if self.model.gradient_checkpointing and self.training:
            cache = None
        elif use_cache and cache is None:
            cache = DynamicCache()
        embedding = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        wants_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        states = [embedding * settings.embedding_mult] if wants_states else None
        last = self.model(embedding, make_context(embedding, attention_mask, position_ids, cache), states)
        logits = self.lm_head((last[:, -logits_to_keep:] / settings.logit_divisor).to(embedding.dtype))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **others)
        hidden = tuple(state.to(embedding.dtype) for state in (*states[:-1], last)) if states else None
        return CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=hidden, **{CACHE: cache})
