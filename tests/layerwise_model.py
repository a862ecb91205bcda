"""A model with its own code, in the manner of OpenELM: widths differ by layer, and its rotary table is built lazily."""

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

WIDTH, HEAD = 64, 16


class LayerwiseConfig(PreTrainedConfig):
    model_type = "layerwise"

    def __init__(self, **kwargs):
        self.vocab_size, self.num_hidden_layers, self.max_position_embeddings = 704, 3, 256
        self.heads, self.kv_heads, self.mlp_widths = [2, 4, 6], [1, 2, 2], [32, 96, 160]
        super().__init__(**kwargs)


class Block(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        self.config, self.index, self.is_causal = config, index, True
        self.heads = [config.heads[index], config.kv_heads[index], config.kv_heads[index]]
        self.num_key_value_groups = self.heads[0] // self.heads[1]
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-6) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, sum(self.heads) * HEAD), nn.Linear(self.heads[0] * HEAD, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, config.mlp_widths[index]), nn.GELU(), nn.Linear(config.mlp_widths[index], WIDTH)
        )
        self.angles = None

    def rotate(self, x, position_ids):
        if self.angles is None:
            positions = torch.arange(self.config.max_position_embeddings, device=x.device)
            self.angles = torch.outer(positions, 100 ** -torch.linspace(0, 1, HEAD // 2, device=x.device)).repeat(1, 2)
        angles, (first, second) = self.angles[position_ids][:, None], x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    def forward(self, x, mask, position_ids, cache):
        query, key, value = self.qkv(self.norms[0](x)).unflatten(-1, (-1, HEAD)).transpose(1, 2).split(self.heads, 1)
        query, key = self.rotate(query, position_ids), self.rotate(key, position_ids)
        if cache is not None:
            key, value = cache.update(key, value, self.index)
        attended, _ = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation](self, query, key, value, mask)
        x = x + self.out(attended.flatten(2))
        return x + self.mlp(self.norms[1](x))


class LayerwiseForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LayerwiseConfig
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, WIDTH)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.num_hidden_layers))
        self.post_init()

    def forward(self, input_ids, attention_mask=None, position_ids=None, cache=None, use_cache=False, **kwargs):
        cache = DynamicCache() if use_cache and cache is None else cache
        x = self.embed_tokens(input_ids)
        position_ids = torch.arange(x.shape[1])[None] if position_ids is None else position_ids
        mask = create_causal_mask(self.config, x, attention_mask, cache, position_ids)
        for block in self.blocks:
            x = block(x, mask, position_ids, cache)
        return CausalLMOutputWithPast(logits=nn.functional.linear(x, self.embed_tokens.weight), cache=cache)
