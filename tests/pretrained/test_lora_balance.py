import copy
import math

import peft
import polars as pl
import pytest
import torch
import torch.nn.functional as F
import transformers
from language_models import byte_tokenizer, save_language_model

import hushgrad as hg
from hushgrad.pretrained.base import BaseModel
from hushgrad.pretrained.language_model import ModelFactory
from hushgrad.pretrained.lora_balance import AdapterBalance, squared_gradient_norms
from hushgrad.tasks.adam import adam
from hushgrad.tasks.optimizers import override

ROWS = torch.randint(0, 250, (4, 9), generator=torch.Generator().manual_seed(0))
AUTO = transformers.AutoModelForCausalLM


def text_loss(model, tokens):
    return F.cross_entropy(model(input_ids=tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none").sum(1)


def saved_in_bfloat16(folder, config):
    torch.manual_seed(0)
    AUTO.from_config(config).bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return BaseModel.find(str(folder))


CONFIGS = {
    "llama": transformers.LlamaConfig(
        vocab_size=258, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    ),
    "gpt2": transformers.GPT2Config(vocab_size=258, n_embd=16, n_layer=1, n_head=2),
    "computed positions": transformers.XGLMConfig(
        vocab_size=258, d_model=16, ffn_dim=8, num_layers=1, attention_heads=2
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return BaseModel.find(save_language_model(tmp_path_factory.mktemp("base")))


@pytest.fixture(scope="module")
def uneven(base, tmp_path_factory):
    """It computes what `base` does, with one layer 64 times larger and the one before it as much smaller."""
    folder = tmp_path_factory.mktemp("uneven")
    model = base.load(AUTO)
    model.model.layers[0].mlp.up_proj.weight.data /= 64
    model.model.layers[0].mlp.down_proj.weight.data *= 64
    model.save_pretrained(folder)
    base.tokenizer().save_pretrained(folder)
    return BaseModel.find(str(folder))


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_gradient_norms_of_mapped_weights_are_those_of_autograd_in_float32(config, tmp_path):
    base = saved_in_bfloat16(tmp_path, config)
    found = squared_gradient_norms(base.load(AUTO, mapped=True), ROWS)
    model = base.load(AUTO)
    text_loss(model, ROWS).sum().backward()
    expected = {name: model.get_submodule(name).weight.grad.square().sum().item() / 32 for name in found}
    assert len(found) >= 4
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_mapped_model_becomes_the_usual_one(config, tmp_path):
    factory = ModelFactory(saved_in_bfloat16(tmp_path, config), "full")
    mapped = factory.mapped()
    assert not any(parameter.untyped_storage().resizable() for parameter in mapped.parameters())
    assert torch.equal(mapped.float()(ROWS).logits, factory()(ROWS).logits)


def test_mapped_weights_are_not_rounded_to_the_type_that_a_configuration_claims(tmp_path):
    save_language_model(tmp_path)
    transformers.AutoConfig.from_pretrained(tmp_path, dtype="bfloat16").save_pretrained(tmp_path)
    factory = ModelFactory(BaseModel.find(str(tmp_path)), "full")
    assert "bfloat16" in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(factory.mapped().state_dict(), factory().state_dict(), rtol=0, atol=0)


def test_balanced_adapters_train_as_those_with_an_alpha_for_each_layer(uneven):
    balance = AdapterBalance.of(uneven, uneven.tokenizer(), 128)
    assert len(set(balance.paces.values())) > 1
    torch.manual_seed(0)
    balanced = ModelFactory(uneven, "lora", balance)()
    config = copy.deepcopy(balanced.peft_config["default"])
    assert not config.alpha_pattern
    config.alpha_pattern = {name: config.lora_alpha * pace for name, pace in balance.paces.items()}
    torch.manual_seed(0)
    reference = peft.get_peft_model(uneven.load(AUTO), config)
    for name, parameter in reference.named_parameters():
        parameter.data *= balance.gain if "lora_A" in name else 1
    trained = [parameter for parameter in reference.parameters() if parameter.requires_grad]
    optimizers = adam(balanced.parameters()), torch.optim.Adam(trained, betas=(0.0, 0.999))

    before = text_loss(balanced, ROWS)
    for model, optimizer in zip((balanced, reference), optimizers, strict=True):
        override(optimizer, "lr", 0.01)
        settings = {"noise_multiplier": 0.1, "steps": 3, "batch_size": 4, "insecure_seed": 0}
        with pytest.warns(hg.UtilityWarning):
            hg.PrivateTraining(model, optimizer, ROWS, text_loss, **settings).fit(progress=False)
    torch.testing.assert_close(text_loss(balanced, ROWS), text_loss(reference, ROWS), rtol=1e-3, atol=0)
    assert (text_loss(balanced, ROWS) - before).abs().min() > 0.1


def test_a_layer_whose_output_is_magnified_gets_a_smaller_adapter(base, uneven):
    usual, changed = (AdapterBalance.of(each, base.tokenizer(), 128) for each in (base, uneven))
    name = "model.layers.0.mlp.up_proj"
    sizes = [balance.gain**2 * balance.paces[name] for balance in (usual, changed)]
    assert abs(math.log2(sizes[0] / sizes[1]) - 6) < 1.3


def test_the_plan_judges_the_runs_own_rate_and_not_the_slowest_layers(uneven):
    table = pl.DataFrame({"text": [f"visit {row}" for row in range(800)]})
    task = hg.open_table(table, text="text", unit="row", model=uneven.name)
    usual = hg.plan(task, epsilon=8).outlooks[0]
    hot = hg.plan(task, epsilon=8, learning_rate=4 * usual.settings["learning_rate"]).outlooks[0]
    assert usual.assessment.checks["drift"].value == pytest.approx(1, rel=0.3)
    assert hot.assessment.checks["drift"].margin < 1


def test_with_little_noise_the_rate_is_lower_and_the_plan_agrees(uneven):
    table = pl.DataFrame({"text": [f"visit {row}" for row in range(800)]})
    task = hg.open_table(table, text="text", unit="row", model=uneven.name)
    loud, quiet = (hg.plan(task, noise_multiplier=multiplier).outlooks[0] for multiplier in (1, 0.01))
    assert quiet.settings["learning_rate"] == pytest.approx(loud.settings["learning_rate"] / 4)
    assert quiet.assessment.suggested_learning_rate is None


def test_lora_takes_correlated_noise_at_epsilon_8_and_can_be_audited(uneven):
    table = pl.DataFrame({"text": [f"visit {row % 7}" for row in range(400)]})
    task = hg.open_table(table, text="text", unit="row", model=uneven.name, holdout=0)
    assert hg.plan(task, epsilon=8).outlooks[0].settings["noise"] == "correlated"
    assert hg.audit(task, epsilon=8, steps=2, quick=True, progress=False).passed
