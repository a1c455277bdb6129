"""Parameters and buffers as constants."""

import weakref

import pytest
import torch
from torch import nn

import lightsched.pytorch
from lightsched.pytorch.dynamo import compiled
from lightsched.pytorch.dynamo.freezing import Frozen
from lightsched.runtime.executable import Executable

OPTIONS = {"target": "sm_80", "device": "sim", "strict": True, "freeze": True}


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The names of the constants of each build."""
    torch._dynamo.reset()
    seen, build = [], compiled.cached_build
    monkeypatch.setattr(compiled, "cached_build", lambda *a: seen.append(sorted(a[-1])) or build(*a))
    with torch.no_grad():
        yield seen


def frozen(model, **options):
    return torch.compile(model, backend="lightsched", options=OPTIONS | options)


def convolution_and_norm():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)).eval().to(memory_format=torch.channels_last)
    model[1].running_var.uniform_(0.5, 2)
    return model


def test_weights_are_copied_once_for_each_instance_of_a_model(builds):
    first, second, x = convolution_and_norm(), convolution_and_norm(), torch.randn(2, 4, 5, 5)
    for model in first, second, first, second:
        torch.testing.assert_close(frozen(model)(x), model(x))
    assert len(builds) == 2 and {"0.weight", "1.running_var"} <= {*builds[0]}


def test_changed_weights_are_packed_again_with_no_new_build(builds, monkeypatch):
    def swap_twice():  # the second may get the address that the weight had
        for _ in range(2):
            model[0].bias.data = torch.randn(8)

    def add_in_inference_mode():
        with torch.inference_mode():
            model[1].running_var.add_(1)

    model, x, refills, replace = convolution_and_norm(), torch.randn(2, 4, 5, 5), [], Executable._replace_constants
    monkeypatch.setattr(Executable, "_replace_constants", lambda *a: refills.append(sorted(a[1])) or replace(*a))
    changes = [
        lambda: None,
        lambda: model[0].weight[2].mul_(3),
        lambda: None,
        swap_twice,
        add_in_inference_mode,
        lambda: model.load_state_dict(convolution_and_norm().state_dict()),
    ]
    for change in changes:
        change()
        torch.testing.assert_close(frozen(model)(x), model(x))
    assert len(builds) == 1 and len(refills) == 4 and refills[:3] == [["0.weight"], ["0.bias"], ["1.running_var"]]
    model[0].bias = nn.Parameter(torch.randn(8))
    torch.testing.assert_close(frozen(model)(x), model(x))


WRITES = {
    "data +=": lambda w: setattr(w, "data", w.data.__iadd__(1)),
    "data.copy_": lambda w: w.data.copy_(w + 1),
    "an element of data": lambda w: w.data.__setitem__(0, w[0] + 1),
    "out=data": lambda w: torch.add(w, 1, out=w.data),
    "_foreach_add_": lambda w: torch._foreach_add_([w.data], 1),
    "NumPy": lambda w: w.detach().numpy().__iadd__(1),
    "DLPack": lambda w: torch.from_dlpack(w.detach()).add_(1),
    "the storage": lambda w: w.untyped_storage().copy_((w + 1).untyped_storage()),
    "new storage": lambda w: [setattr(w, "data", w + 1) for _ in range(2)],
}


def holding():
    """A `Frozen` whose executable is a dictionary of copies, and the names of each build and each refill."""
    copies = []

    def copied(weights):
        copies.append(list(weights))
        return {name: weight.detach().numpy().tolist() for name, weight in weights.items()}

    return Frozen(copied, lambda held, weights: held.update(copied(weights))), copies


@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_raises_no_version_reaches_every_function_that_holds_the_weight(write):
    weights, holders = {"w": nn.Parameter(torch.ones(4)), "b": torch.ones(2)}, [holding(), holding()]
    for _ in range(3):
        for held, _ in holders * 2:
            assert held.executable_for(weights)[0]["w"] == weights["w"].tolist()
        WRITES[write](weights["w"])
    assert [copies for _, copies in holders] == [[["w", "b"], ["w"], ["w"]]] * 2


def test_a_lora_is_merged_and_unmerged_through_data(builds):
    model, x, delta = nn.Linear(8, 8), torch.randn(2, 8), torch.randn(8, 2) @ torch.randn(2, 8)
    for sign in 0, 1, -1:
        model.weight.data += sign * delta
        torch.testing.assert_close(frozen(model)(x), model(x))
    assert [*map(len, builds)] == [2]


def test_another_part_of_the_same_storage_is_a_change():
    (held, _), both, weight = holding(), torch.arange(4.0), torch.ones(2)
    for weight.data in both[:2], both[2:]:
        assert held.executable_for({"w": weight})[0]["w"] == weight.tolist()


def test_a_weight_whose_address_is_taken_at_every_call_stops_being_frozen():
    (held, copies), weights = holding(), {"exposed": torch.ones(2), "changed": torch.ones(2)}
    for _ in range(12):
        weights["exposed"].data_ptr(), weights["changed"].add_(1)
        constants = held.executable_for(weights)[1]
    assert list(constants) == copies[-1] == ["changed"]


def test_memory_that_pytorch_does_not_own_is_not_frozen():
    assert not holding()[0].executable_for({"w": torch.frombuffer(bytearray(16), dtype=torch.float32)})[1]


def test_a_frozen_weight_keeps_its_memory_and_can_be_saved_and_shared(tmp_path):
    weight = torch.ones(4)
    address = weight.data_ptr()
    for use in lambda: torch.save(weight, tmp_path / "weight"), weight.share_memory_:
        assert weight.data_ptr() == address
        assert Frozen(lambda _: None, None).executable_for({"w": weight})[1]
        use()
        weight.add_(1)
    assert weight.tolist() == [3] * 4 and torch.load(tmp_path / "weight").tolist() == [1] * 4


def test_inference_tensors_have_no_version_and_are_read_at_each_call(builds):
    with torch.inference_mode():
        model, x = nn.Linear(4, 4), torch.ones(2, 4)
        for _ in range(2):
            torch.testing.assert_close(frozen(model)(x), model(x))
            model.weight.add_(1)
    assert builds == [[]]


def test_what_was_built_goes_with_its_weights():
    held, weight = Frozen(lambda _: nn.Identity(), None), torch.ones(4)
    built = weakref.ref(held.executable_for({"w": weight})[0])
    assert built() is not None
    del weight
    assert built() is None


class Counter(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.breaks, self.gain, self.plain = breaks, nn.Parameter(torch.full((4,), 2.0)), torch.zeros(4)
        self.register_buffer("count", torch.zeros(4))

    def forward(self, x):
        y = x * self.gain + self.count + self.plain
        if self.breaks:
            torch._dynamo.graph_break()
        self.count += 1
        return y


@pytest.mark.parametrize("breaks", [False, True])
def test_a_buffer_that_the_model_changes_and_a_plain_tensor_are_read_at_each_call(breaks, builds):
    model = Counter(breaks)
    for step in range(3):
        assert frozen(model)(torch.ones(4)).tolist() == [2 + 11 * step] * 4
        model.plain += 10
    assert ["gain"] in builds and len(builds) == (3 if breaks else 1)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()

        def layer(*arguments):
            return nn.Sequential(nn.Conv2d(*arguments, bias=False), nn.BatchNorm2d(arguments[1]))

        reduce, mix = layer(inputs, width, 1), layer(width, width, 3, stride, 1)
        self.body = nn.Sequential(reduce, nn.ReLU(), mix, nn.ReLU(), layer(width, 4 * width, 1))
        self.shortcut = layer(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


@pytest.mark.parametrize("target", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90a"])
def test_a_channels_first_residual_network_repacks_only_its_picture(target):
    with torch.device("meta"):
        stem = nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        blocks = Bottleneck(64, 64, 1), Bottleneck(256, 128, 2), Bottleneck(512, 128, 1)
        model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)).half().eval()
        picture = torch.empty(32, 3, 224, 224).half()
    (schedule,) = lightsched.pytorch.schedules(frozen(model, target=target), picture)
    (repack,) = [launch for launch in schedule.report() if not launch["stages"]]
    assert repack["read_bytes"] == picture.nbytes
