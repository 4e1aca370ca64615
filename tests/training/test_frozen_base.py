"""Releases and checkpoints hold what was trained, and loading them gives back the very model."""

import hashlib
import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import hushgrad as hg

TOKENS = torch.randint(40, (32, 6), generator=torch.Generator().manual_seed(0))
ROWS = (torch.randn(32, 600, generator=torch.Generator().manual_seed(0)), torch.arange(32) % 2)
SIZES = {
    "vocab_size": 40,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False).save_pretrained(folder)
    return folder


def with_lora(folder, **loading):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **loading)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def language_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def run_of(model, data=TOKENS, loss=language_loss, **settings):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    return hg.PrivateTraining(model, optimizer, data, loss, noise_multiplier=1, steps=3, batch_size=8, **settings)


def frozen_network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Tanh(), nn.Linear(600, 2))


def network_run(model, **settings):
    return run_of(model, ROWS, lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]), **settings)


def assert_same_logits(model, other):
    with torch.no_grad():
        torch.testing.assert_close(other.eval()(input_ids=TOKENS).logits, model.eval()(input_ids=TOKENS).logits)


def test_an_adapters_release_is_small_and_every_library_loads_it(llama, tmp_path):
    model = with_lora(llama)
    run = run_of(model).fit(progress=False)
    guarantee = run.release(tmp_path)
    release = tmp_path / "release"
    (weights,) = release.glob("*.safetensors")
    assert all("lora_" in name for name in safetensors.torch.load_file(weights))
    assert guarantee.weights_sha256 == run.guarantee.weights_sha256 == hashlib.sha256(weights.read_bytes()).hexdigest()
    base_sha256 = hashlib.sha256((llama / "model.safetensors").read_bytes()).hexdigest()
    assert json.loads((release / "base.json").read_text())["bases"][0]["sha256"] == base_sha256
    assert base_sha256 in guarantee.initial_weights
    assert str(guarantee).splitlines()[0] in (release / "README.md").read_text()
    assert_same_logits(model, peft.AutoPeftModelForCausalLM.from_pretrained(release))
    assert_same_logits(model, transformers.AutoModelForCausalLM.from_pretrained(release))
    assert_same_logits(model, hg.load(tmp_path, model=with_lora(llama)).model)

    further = with_lora(llama)
    assert run_of(further, init_from=tmp_path).guarantee.epsilon > guarantee.epsilon
    assert_same_logits(model, further)


def test_a_release_refuses_another_base_and_follows_one_that_moved(llama, tmp_path):
    model = with_lora(llama)
    run_of(model).fit(progress=False).release(tmp_path / "run")
    moved = shutil.copytree(llama, tmp_path / "moved")
    assert_same_logits(model, hg.load(tmp_path / "run", model=with_lora(moved)).model)
    changed = with_lora(llama)
    changed.get_input_embeddings().weight.data[7, 3] += 1
    with pytest.raises(hg.ModelError, match="embed_tokens"):
        hg.load(tmp_path / "run", model=changed)


def test_a_frozen_weight_that_the_user_changed_is_in_the_release(llama, tmp_path):
    model = with_lora(llama)
    model.get_input_embeddings().weight.data[7] += 1
    run_of(model).fit(progress=False).release(tmp_path)
    assert_same_logits(model, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "release"))
    assert_same_logits(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "release"))
    assert_same_logits(model, hg.load(tmp_path, model=with_lora(llama)).model)


def test_a_frozen_weight_that_is_changed_behind_its_version_is_in_the_release(llama, tmp_path):
    model = with_lora(llama)
    run = run_of(model)
    model.get_input_embeddings().weight.data[7] += 1
    run.fit(progress=False).release(tmp_path)
    assert_same_logits(model, hg.load(tmp_path, model=with_lora(llama)).model)


def test_a_model_that_is_cast_before_its_release_loads(tmp_path):
    model = frozen_network(0)
    run = network_run(model).fit(progress=False)
    model.double()
    run.release(tmp_path)
    torch.testing.assert_close(
        hg.load(tmp_path, model=frozen_network(1).double()).model.state_dict(), model.state_dict()
    )


def test_a_model_that_is_trained_in_full_loads_with_from_pretrained(llama, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    run_of(model).fit(progress=False).release(tmp_path)
    assert_same_logits(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "release"))


def test_a_head_on_a_frozen_encoder_keeps_the_frozen_layer_that_was_drawn_at_random(bert, tmp_path):
    def build():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(bert)
        model.bert.requires_grad_(False)
        return model

    model = build()
    run = run_of(model, loss=lambda model, tokens: model(input_ids=tokens, labels=tokens[:, 0] % 2).loss)
    run.fit(progress=False).release(tmp_path)
    release = tmp_path / "release"
    assert (release / "adapter_model.safetensors").stat().st_size < (bert / "model.safetensors").stat().st_size / 10
    assert_same_logits(model, hg.load(tmp_path, model=build()).model)
    assert_same_logits(model, peft.AutoPeftModel.from_pretrained(release))
    assert_same_logits(model, transformers.AutoModelForSequenceClassification.from_pretrained(release))


@pytest.mark.parametrize("four_bit", [False, True])
def test_an_adapters_checkpoint_is_small_and_resumes(llama, tmp_path, four_bit):
    loading = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)} if four_bit else {}
    model = with_lora(llama, **loading).train()
    run = run_of(model)
    next(iter(run))
    run.save(tmp_path / "run.safetensors")
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 30_000
    again = with_lora(llama, **loading).train()
    resumed = run_of(again).load(tmp_path / "run.safetensors")
    torch.testing.assert_close(again.state_dict(), model.state_dict())
    assert resumed.fit(progress=False).steps_trained == 3


def test_a_release_refuses_another_quantised_base(llama, tmp_path):
    sibling = transformers.AutoModelForCausalLM.from_pretrained(llama)
    sibling.model.layers[0].mlp.up_proj.weight.data += 1
    sibling.save_pretrained(tmp_path / "sibling")
    loading = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}
    run_of(with_lora(llama, **loading).train()).release(tmp_path / "run")
    with pytest.raises(hg.ModelError, match="Load that base"):
        hg.load(tmp_path / "run", model=with_lora(tmp_path / "sibling", **loading))


def test_frozen_weights_of_unknown_origin_are_left_out_but_never_lost(tmp_path):
    model = frozen_network(0)
    run = network_run(model)
    next(iter(run))
    run.save(tmp_path / "saved" / "run.safetensors")
    assert (tmp_path / "saved" / "run.safetensors").stat().st_size < 50_000
    again = frozen_network(1)
    resumed = network_run(again).load(tmp_path / "saved" / "run.safetensors")
    torch.testing.assert_close(again.state_dict(), model.state_dict())

    resumed.fit(progress=False).release(tmp_path / "run")
    assert set(safetensors.torch.load_file(tmp_path / "run/release/model.safetensors")) == {"2.weight", "2.bias"}
    torch.testing.assert_close(
        hg.load(tmp_path / "run", model=frozen_network(2)).model.state_dict(), again.state_dict()
    )
    shared = shutil.copytree(tmp_path / "run/release", tmp_path / "shared/release")
    torch.testing.assert_close(hg.load(shared, model=frozen_network(0)).model.state_dict(), again.state_dict())
    with pytest.raises(hg.ModelError, match="same frozen weights"):
        hg.load(shared, model=frozen_network(2))


def test_a_layer_that_was_trained_and_then_frozen_is_in_the_release(tmp_path):
    model = frozen_network(0)
    run = network_run(model)
    for step in run:
        model[0].requires_grad_(step.index == 0)
    run.release(tmp_path)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "release/model.safetensors"), model.state_dict())


def test_the_best_weights_include_a_layer_that_was_unfrozen_after_them():
    model = frozen_network(0)
    scores = iter([1.0, 0.0, 0.0])
    score = [0.0]
    metric = hg.Metric(lambda model, batch: torch.full((len(batch[0]),), score[0]), name="score")
    validation = hg.Validation((ROWS[0] + 1, ROWS[1]), metric=metric, checks=3, public=True)
    run = network_run(model, validation=validation)
    score[0] = next(scores)
    for step in run:
        if step.index == 0:
            best = {name: value.clone() for name, value in model.state_dict().items()}
        model.requires_grad_(True)
        score[0] = next(scores, 0.0)
    torch.testing.assert_close(model.state_dict(), best)


@pytest.mark.parametrize("setting", ["validation", "moving_average"])
def test_a_run_ends_with_its_chosen_weights_under_a_wrapper_that_renames_them(setting):
    value = hg.Validation((ROWS[0] + 1, ROWS[1]), checks=3, public=True) if setting == "validation" else 0.9
    ends = []
    for wrap in (lambda layer: layer, checkpoint_wrapper):
        torch.manual_seed(0)
        model = nn.Sequential(wrap(nn.Linear(600, 2)))
        network_run(model, insecure_seed=0, **{setting: value}).fit(progress=False)
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends)


def test_reading_the_guarantee_serialises_nothing_until_the_weights_change(monkeypatch):
    model = frozen_network(0)
    run = network_run(model).fit(progress=False)
    with monkeypatch.context() as patched:
        patched.delattr(safetensors.torch, "save")
        before = run.guarantee.weights_sha256
    with torch.no_grad():
        model[2].bias += 1
    assert run.guarantee.weights_sha256 != before
