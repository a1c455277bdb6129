"""Small Hugging Face models follow eager's loss through five steps of an optimiser."""

import copy

import pytest
import torch

from bench.networks.training import Loss, with_lora

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
    network = Loss(transformers.ResNetForImageClassification(config), False)
    batch = torch.randn(4, 3, 32, 32).contiguous(memory_format=torch.channels_last), torch.arange(4)
    return network.to(memory_format=torch.channels_last), batch, lambda weights: torch.optim.SGD(weights, 0.02, 0.9)


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes)
    network = Loss(with_lora(transformers.LlamaForCausalLM(config), 4), True)
    return network, torch.randint(50, (2, 2, 9)).unbind(), lambda weights: torch.optim.AdamW(weights, 0.01)


@pytest.mark.parametrize("make", [resnet, llama])
def test_the_loss_falls_as_in_eager(harness, gradients, make):
    def losses(run, network):
        optimiser = make_optimiser([each for each in network.parameters() if each.requires_grad])
        for _ in range(5):
            optimiser.zero_grad()
            (loss := run(*batch)).backward()
            optimiser.step()
            yield loss.item()

    network, batch, make_optimiser = make()
    twin = copy.deepcopy(network.train())
    got, want = [*losses(harness.compile(network), network)], [*losses(twin, twin)]
    assert want[-1] < 0.95 * want[0]
    assert got == pytest.approx(want, rel=1e-4)
    harness.assert_same([*network.buffers()], [*twin.buffers()], slack=10)
