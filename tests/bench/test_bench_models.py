import attrs
import pytest

from bench.report.results import BARE, COMPILED, EAGER, MODELS, OURS, ZOO, Job, Model
from tests.bench.stand_ins import CpuDevice

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from bench.gpu import models  # noqa: E402
from bench.gpu.session import Session  # noqa: E402
from bench.gpu.timing import Effort  # noqa: E402
from bench.static import training, zoo  # noqa: E402

QUICK = Effort(most_sets=2, least_calls=1)


@pytest.fixture(autouse=True)
def nothing_loaded():
    yield
    models.load.cache_clear()


def saved(kind, folder):
    """A very small model of the same architecture, in a folder that stands for its name on the hub."""
    torch.manual_seed(0)
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
        network, shape = transformers.ResNetForImageClassification(config), (2, 3, 16, 16)
    elif kind == "decoder":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        network, shape = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)), (2, 8)
    else:
        config = transformers.DistilBertConfig(vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=16)
        network, shape = transformers.DistilBertForSequenceClassification(config), (2, 8)
    network.save_pretrained(folder)
    return Model(kind, str(folder), kind, shape)


@pytest.mark.parametrize("kind", ["resnet", "distilbert", "decoder"])
def test_a_model_runs_in_eager_and_has_no_bare_operator(kind, tmp_path):
    model, session = saved(kind, tmp_path), Session("sm_80", CpuDevice, QUICK)
    result, _ = Session("sm_80", lambda: CpuDevice(l2_bytes=2**20))(Job(model, EAGER))
    assert (result.status, result.note, result.rotated_sets) == ("ok", "pretrained weights", 2)
    assert result.error > 0, "the expected logits come from float32"
    assert session(Job(model, BARE))[0].status == "none"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resnet", "distilbert", "decoder"])
def test_a_model_runs_through_both_backends(kind, tmp_path):
    model, session = saved(kind, tmp_path), Session("sm_80", CpuDevice, QUICK)
    for contender in (OURS, COMPILED):
        result, _ = session(Job(model, contender))
        assert result.status == "ok", result.note


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resnet", "decoder"])
def test_a_training_step_is_timed_and_counted(kind, tmp_path):
    model, session = attrs.evolve(saved(kind, tmp_path), trains=True), Session("sm_80", CpuDevice, QUICK)
    for contender in (OURS, EAGER):
        result, _ = session(Job(model, contender))
        assert result.status == "ok", result.note
    ((_, forward, backward, *_),) = training.step_table([model], "sm_80").rows
    assert forward > 0 and backward > 0


def tiny(piece):
    """The last number of a sequence's shape, or the second of a picture's, is its width."""
    rank, shape = len(piece.input_shape), [min(n, 2) for n in piece.input_shape]
    return attrs.evolve(piece, input_shape=(2, 8, 4, 4) if rank == 4 else (*shape[:-1], 32))


@pytest.mark.slow
@pytest.mark.parametrize("piece", ZOO, ids=lambda piece: piece.name)
def test_a_piece_of_the_zoo_is_checked_and_timed(piece):
    session = Session("sm_80", CpuDevice, Effort(most_sets=2, least_calls=1, least_samples=2, most_samples=2))
    for contender in (OURS, EAGER):
        result, _ = session(Job(tiny(piece), contender))
        assert result.status == "ok", result.note


def test_a_piece_of_the_zoo_is_counted_with_no_weights():
    (piece,) = (each for each in ZOO if each.name == "lora_16_tokens")
    ((*_, launches, products, written),) = zoo.table([piece], "sm_80").rows
    assert launches >= products >= 1 and float(written.removesuffix(" MB")) >= 0.39  # its result


@pytest.mark.slow
@pytest.mark.parametrize("layer", training.CONVOLUTIONS)
def test_a_convolutions_gradients_need_few_more_instructions_per_mma_than_it_does(layer):
    forward, *gradients = training.instructions_per_mma(layer, "sm_80")
    assert max(gradients) <= 1.25 * forward


@pytest.mark.parametrize(("model", "parameters"), [*zip(MODELS, (25_557_032, 66_955_010, 134_515_008), strict=False)])
def test_with_no_network_the_same_architecture_gets_random_weights(model, parameters, monkeypatch):
    def not_cached(*arguments, **options):
        assert options["local_files_only"]
        raise OSError("not in the cache")

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", not_cached)
    with torch.device("meta"):
        network, note = models.load(model)
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters
    assert note.startswith("random weights") and not network.training
