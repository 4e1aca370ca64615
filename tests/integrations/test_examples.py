"""The examples run, and do what they say."""

import gan
import lightning
import lightning_recipe
import lora_fine_tuning
import pytest
import tokenizers
import torch
import transformers as hf
from runs import separable
from torch import nn
from torch.utils.data import DataLoader

import hushgrad as hg


def fit_with_lightning(*arguments, **settings):
    module = lightning_recipe.PrivateModule(
        nn.Linear(4, 2), separable(2000), lightning_recipe.loss, size=2000, batch_size=200, epsilon=3
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet, **settings)
    trainer.fit(module, *arguments)
    return module, trainer


def test_the_lightning_recipe_learns_within_its_budget():
    module, trainer = fit_with_lightning()
    x, y = separable(1000)
    assert (module.model(x).argmax(1) == y).float().mean() > 0.9
    assert trainer.global_step == module.run.steps_taken == module.run.total_steps == 20
    assert trainer.callback_metrics["epsilon_spent"].item() == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("settings", [{"accumulate_grad_batches": 2}, {"gradient_clip_val": 1}])
def test_lightning_settings_that_would_break_the_guarantee_are_refused_by_name(settings):
    with pytest.raises(Exception, match=next(iter(settings))):
        fit_with_lightning(**settings)


def test_lightning_is_not_given_a_loader():
    with pytest.raises(hg.SettingError, match="dataloader"):
        fit_with_lightning(DataLoader(range(5)))


@pytest.mark.filterwarnings("error::hushgrad.SlowPathWarning")
def test_lora_fine_tuning_moves_only_the_adapters_and_then_generates():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel())
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["<end>"])
    words.train_from_iterator(lora_fine_tuning.made_up_notes(4000), trainer)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    sizes = {
        "vocab_size": len(tokenizer),
        "n_embd": 16,
        "n_layer": 1,
        "n_head": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    base = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes))
    before = {parameter: parameter.clone() for parameter in base.parameters()}
    model, _ = lora_fine_tuning.fine_tune(base, tokenizer, name="tiny", steps=3)
    assert all(torch.equal(parameter, value) for parameter, value in before.items())
    assert all(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name)
    assert lora_fine_tuning.continuation(model, tokenizer).startswith("Clinic note")


@pytest.mark.filterwarnings("error::hushgrad.SlowPathWarning")
def test_the_gans_points_move_to_the_records():
    generator, _ = gan.train(gan.made_up_points(), steps=400)
    points = generator(torch.randn(2000, gan.LATENT_SIZE))
    assert points.mean(0).tolist() == pytest.approx([2, -1], abs=0.5)
