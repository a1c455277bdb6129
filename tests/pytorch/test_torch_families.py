"""Tiny models of current families run wholly in our kernels, and give eager's values."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

TEXT = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.1}
HEADS = TEXT | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 32}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
WINDOWED = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
ROUTED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
DECODERS = {
    "qwen3": HEADS,
    "qwen3_moe": HEADS | EXPERTS | {"num_experts": 4},
    "deepseek_v3": HEADS | EXPERTS | LATENT | ROUTED | {"num_key_value_heads": 2, "head_dim": 8},
    "gpt_oss": HEADS | EXPERTS | WINDOWED | {"num_local_experts": 4},
    "gemma3_text": HEADS | WINDOWED,
    "qwen3_5_text": HEADS | DELTA | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "mamba": TEXT | {"state_size": 4},
    "mamba2": TEXT | {"state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 4},
}
PICTURES = {
    "swin": {
        "image_size": 16,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [1, 2],
        "window_size": 4,
    },
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 0.5},
    "efficientnet": {"in_channels": [32, 8], "out_channels": [8, 8], "kernel_sizes": [3, 5], "strides": [1, 2]}
    | {"num_block_repeats": [1, 2], "expand_ratios": [1, 2], "width_coefficient": 1.0, "depth_coefficient": 1.0}
    | {"hidden_dim": 1280, "initializer_range": 0.3},
}


def made(family, sizes):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)).eval()


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoders_prompt(harness, family):
    model = made(family, DECODERS[family])
    harness.check(lambda tokens: model(tokens, use_cache=False).last_hidden_state, torch.randint(48, (1, 6)), slack=5)


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoders_next_tokens(harness, family):
    """The second token shows that the first left the cache right."""
    model, is_recurrent = made(family, DECODERS[family]), family.startswith("mamba")

    def step(tokens, positions, cache):
        given = {"cache_params": cache} if is_recurrent else {"past_key_values": cache, "position_ids": positions}
        return model(tokens, use_cache=True, **given).last_hidden_state

    cache, tokens = transformers.StaticCache(config=model.config, max_cache_len=8), torch.randint(48, (2, 7))
    positions = torch.arange(7).repeat(2, 1)
    step(tokens[:, :5], positions[:, :5], cache)
    compiled, own = harness.compile(step), copy.deepcopy(cache)
    for place in 5, 6:
        given = tokens[:, place, None].clone(), positions[:, place, None].clone()
        harness.assert_same(compiled(*given, own), step(*given, cache), slack=5)


@pytest.mark.parametrize("family", PICTURES)
def test_a_picture_model(harness, family):
    model = made(family, PICTURES[family])
    harness.check(lambda x: model(x).last_hidden_state, torch.randn(1, 3, 16, 16), slack=5)


def test_whispers_encoder(harness):
    sizes = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    config = transformers.WhisperConfig(**sizes, num_mel_bins=8, max_source_positions=10, init_std=0.1)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config).eval()
    harness.check(lambda x: model(x).last_hidden_state, torch.randn(1, 8, 20), slack=5)


def test_modernbert_with_padding(harness):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "local_attention": 4}
    model, mask = made("modernbert", TEXT | sizes | {"pad_token_id": 0}), torch.arange(9) < torch.tensor([[9], [8]])
    harness.check(lambda *given: model(*given).last_hidden_state, torch.randint(48, (2, 9)), mask.long(), slack=5)


def test_a_unet_with_cross_attention(harness):
    levels = {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"]}
    levels |= {"up_block_types": ["UpBlock2D", "UpBlock2D"], "mid_block_type": None, "block_out_channels": [8, 16]}
    sizes = {"layers_per_block": 1, "cross_attention_dim": 8, "norm_num_groups": 2, "attention_head_dim": 1}
    model = pytest.importorskip("diffusers").UNet2DConditionModel(**levels, **sizes).eval()
    given = torch.randn(1, 4, 4, 4), torch.tensor([3]), torch.randn(1, 5, 8)
    harness.check(lambda *given: model(*given).sample, *given, slack=5)


def test_flux(harness):
    sizes = {"in_channels": 8, "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"joint_attention_dim": 8, "pooled_projection_dim": 8, "num_layers": 1, "num_single_layers": 1}
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(**sizes).eval()
    states = torch.randn(1, 6, 8), torch.randn(1, 3, 8), torch.randn(1, 8), torch.tensor([0.004])
    harness.check(lambda *given: model(*given).sample, *states, torch.rand(6, 3), torch.rand(3, 3), slack=5)
