import hashlib
import importlib.metadata
import json
import runpy
from pathlib import Path

import pytest
import torch
from language_models import save_language_model
from transformers import AutoModelForCausalLM

from hushgrad.errors import ModelError, SettingError
from hushgrad.pretrained.base import BaseModel
from hushgrad.version import TRANSFORMERS_REQUIREMENT


@pytest.fixture
def folder(tmp_path):
    save_language_model(tmp_path / "base")
    return tmp_path / "base"


def change_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_a_base_model_is_known_by_the_hash_of_its_weights(folder):
    described = BaseModel.find(str(folder)).describe()
    assert described["sha256"] == hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    assert BaseModel.from_description(described).folder == folder
    save_language_model(folder, seed=1)
    with pytest.raises(ModelError, match="hashes differ"):
        BaseModel.from_description(described)


def test_pickled_weights_are_refused_even_behind_an_index(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        BaseModel.find(str(folder))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "pytorch_model.bin"}}))
    with pytest.raises(ModelError, match="must name safetensors files"):
        BaseModel.find(str(folder))


@pytest.mark.parametrize(
    "settings",
    [
        {"transformers_weights": "adapter_model.bin"},
        {"configuration_files": ["config.4.0.0.json"]},
        {"text_config": {"quantization_config": {"quant_method": "mxfp4"}}},
    ],
)
def test_no_setting_leads_to_other_weights_or_kernels_in_a_base_or_a_release(folder, settings):
    described = BaseModel.find(str(folder)).describe()
    change_config(folder, **settings)
    with pytest.raises(ModelError, match="plain weights"):
        BaseModel.find(str(folder))
    with pytest.raises(ModelError, match="plain weights"):
        BaseModel.from_full_release(described, folder)


def test_code_that_comes_with_a_model_is_never_run(folder):
    (folder / "own.py").write_text("raise SystemExit('the code ran')")
    change_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.raises(ModelError, match="its own code"):
        BaseModel.find(str(folder)).load(AutoModelForCausalLM)


@pytest.mark.parametrize("setting", ["attn_implementation", "_attn_implementation"])
def test_a_configuration_cannot_choose_the_attention_kernel(folder, setting):
    change_config(folder, **{setting: "no-such-kernel"})
    assert BaseModel.find(str(folder)).load(AutoModelForCausalLM).config._attn_implementation == "sdpa"


def test_a_layer_that_the_files_lack_is_not_drawn_at_random(folder):
    change_config(folder, tie_word_embeddings=False)
    with pytest.raises(ModelError, match=r"lack weights .* 'lm_head\.weight'"):
        BaseModel.find(str(folder)).load(AutoModelForCausalLM)


def test_a_release_is_not_taken_for_a_public_model(folder):
    (folder / "guarantee.json").write_text("{}")
    with pytest.raises(ModelError, match="--init-from"):
        BaseModel.find(str(folder))


@pytest.mark.parametrize(
    ("adaptation", "is_trained"),
    [
        ("head", lambda name: False),
        ("lora", lambda name: "lora_" in name),
        ("full", lambda name: True),
    ],
)
def test_an_adaptation_trains_its_weights_and_starts_from_the_base_model(folder, adaptation, is_trained):
    base = BaseModel.find(str(folder))
    model = base.load(AutoModelForCausalLM)
    tokens = torch.arange(9)[None]
    before = model(tokens).logits
    adapted = base.adapt(model, adaptation, task_type="CAUSAL_LM")
    trained = {name: weight.requires_grad for name, weight in adapted.named_parameters()}
    assert trained == {name: is_trained(name) for name in trained}
    assert any("lora_" in name for name in trained) == (adaptation == "lora")
    assert not any(module.training for module in adapted.modules())
    torch.testing.assert_close(adapted(tokens).logits, before)


@pytest.mark.parametrize("module", ["hushgrad.pretrained", "hushgrad.huggingface"])
def test_a_transformers_older_than_the_extra_asks_for_is_refused(module, monkeypatch):
    assert f'"{TRANSFORMERS_REQUIREMENT}"' in (Path(__file__).parents[2] / "pyproject.toml").read_text()
    source = importlib.import_module(module).__file__
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "5.0.0")
    with pytest.raises((ImportError, SettingError), match=TRANSFORMERS_REQUIREMENT):
        runpy.run_path(source)
