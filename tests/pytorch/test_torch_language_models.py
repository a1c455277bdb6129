"""Small Hugging Face language models decode with a static cache, as `generate()` runs them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kernel_cases import choices_of
from support import slow

from lightsched.pytorch import schedules
from lightsched.rules.attention.choices import AttentionChoices

transformers = pytest.importorskip("transformers")

EXTRAS = {"mixtral": {"num_local_experts": 4}, "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2}}


def small(family, dtype, hidden=64, layers=2, head=16, heads=(4, 2)):
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "moe_intermediate_size": hidden, "head_dim": head}
    config = transformers.AutoConfig.for_model(
        family,
        **sizes,
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        num_hidden_layers=layers,
        vocab_size=96,
        initializer_range=0.1,
        **EXTRAS.get(family, {}),
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype).eval()


@pytest.mark.parametrize(
    ("family", "dtype", "batch"),
    [
        ("llama", torch.float32, 1),
        slow("llama", torch.float16, 3),
        slow("qwen2", torch.float16, 1),
        slow("qwen3", torch.float32, 2),
        slow("gemma", torch.float32, 1),
        slow("gemma2", torch.float32, 2),
        slow("gemma3_text", torch.float32, 1),
        slow("mixtral", torch.float32, 1),
        slow("mixtral", torch.bfloat16, 3),
        slow("qwen3_moe", torch.float32, 2),
    ],
)
def test_generate_gives_eagers_logits(harness, family, dtype, batch):
    model, prompt = small(family, dtype), torch.randint(3, 96, (batch, 5))
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    settings |= {"attention_mask": torch.ones_like(prompt), "output_logits": True, "return_dict_in_generate": True}
    want = model.generate(prompt, disable_compile=True, **settings)
    options = {"device": harness.device, "target": "sm_80", "strict": True}
    config = transformers.CompileConfig(backend="lightsched", mode=None, options=options, fullgraph=True)
    config._compile_all_devices = True
    got = harness.without_default_device(model.generate)(prompt, compile_config=config, **settings)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    harness.assert_same(torch.stack(got.logits).to(dtype), torch.stack(want.logits).to(dtype), slack=3)


RECURRENT = {
    "mamba": {"state_size": 8},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 8},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    | {"intermediate_size": 32, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    | {f"linear_{kind}_head_dim": 16 for kind in ("key", "value")}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", RECURRENT)
def test_a_recurrent_model_matches_eager_on_a_prompt_and_the_tokens_after_it(harness, family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 96, "initializer_range": 0.1}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes | RECURRENT[family]))
    prompt, *tokens = torch.randint(3, 96, (2, 13)).split([11, 1, 1], 1)
    model, keyword = model.eval(), "cache_params" if family.startswith("mamba") else "past_key_values"
    harness.check(lambda ids: model(input_ids=ids, use_cache=False).last_hidden_state, prompt, slack=3)

    def step(ids, cache):
        positions = {} if family.startswith("mamba") else {"position_ids": torch.zeros_like(ids)}
        return model(input_ids=ids, use_cache=True, **{keyword: cache}, **positions).last_hidden_state

    ours, eagers = (transformers.StaticCache(config=model.config, max_cache_len=16) for _ in range(2))
    step(prompt, ours), step(prompt, eagers)
    compiled = harness.compile(step)
    for token in tokens:
        harness.assert_same(compiled(token, ours), step(token, eagers), slack=3)


def step_of(harness, model, batch, length, used, target):
    """The schedule of one step, with `used` tokens in a static cache."""
    cache, config = transformers.StaticCache(config=model.config, max_cache_len=length), model.config
    for layer in range(config.num_hidden_layers):
        past = torch.zeros(batch, config.num_key_value_heads, used, config.head_dim, device="meta").half()
        cache.update(past, past, layer)
    tokens = torch.zeros(batch, 1, dtype=torch.long, device="meta")
    (schedule,) = schedules(
        harness.compile(model, target=target), tokens, position_ids=tokens + 0, past_key_values=cache
    )
    return schedule


@pytest.mark.parametrize(("target", "batch"), [("a100", 1), slow("h100", 1), slow("h100", 16)])
def test_a_layer_is_a_few_launches_that_move_little_but_its_weights_and_cache(harness, target, batch):
    with torch.device("meta"):
        model = small("llama", torch.float16, hidden=4096, head=128, heads=(32, 8))
    schedule = step_of(harness, model, batch, 8192, 16, target)
    first, second = (n for n, each in enumerate(schedule.report()) if each["name"].split("_")[-2] == "attention")
    launches = schedule.report()[first:second]
    assert len(launches) == (6 if batch == 1 else 8) and schedule.report()[second]["name"] == launches[0]["name"]

    # Attention reads just the used part of the cache, as tests/rules/attention/test_attention_machine_code.py counts.
    assert all(each.skips_keys for each in choices_of(schedule, AttentionChoices))
    moved = sum(each["read_bytes"] + each["written_bytes"] for each in launches)
    cache = 2 * batch * 8 * 8192 * 128 * 2
    assert moved - cache <= 1.03 * sum(weight.nbytes for weight in model.model.layers[0].parameters())


@pytest.mark.slow
def test_the_example_makes_eagers_first_tokens(harness):
    example = Path(__file__).parents[2] / "examples" / "generate.py"
    subprocess.run([sys.executable, example, "--device", harness.device, "--tokens", "3"], check=True)
