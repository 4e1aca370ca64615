"""TRL's `SFTTrainer`, trained privately."""

import json

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers as hf
import trl
from reference import assert_near, by_unit, clipped_sum, gradients_by_loop
from torch.nn.utils import parameters_to_vector

import hushgrad as hg
from hushgrad.huggingface import PrivateSFTTrainer

WORDS = ["<end>", "a", "b", "c", "d", "e"]


def dialogues(count, extra=""):
    return datasets.Dataset.from_list(
        [
            {"prompt": " ".join(WORDS[1 : 2 + i % 5]), "completion": f" {WORDS[1 + i % 3]}{extra}", "user": i % 4}
            for i in range(count)
        ]
    )


@pytest.fixture
def trainer(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    sizes = {"vocab_size": 6, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}

    def make(arguments=None, **settings):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(num_attention_heads=2, **sizes))
        usual = {"per_device_train_batch_size": 4, "max_steps": 1, "use_cpu": True, "bf16": False}
        args = trl.SFTConfig(str(tmp_path), report_to=[], disable_tqdm=True, **{**usual, **(arguments or {})})
        return PrivateSFTTrainer(model, args, train_dataset=dialogues(12), processing_class=tokenizer, **settings)

    return make


@pytest.mark.filterwarnings("error::hushgrad.SlowPathWarning")
def test_a_step_is_the_clipped_mean_over_users_of_the_loss_on_their_completions(trainer):
    def example(row):
        prompt = [WORDS.index(word) for word in row["prompt"].split()]
        completion = [WORDS.index(row["completion"].strip()), 0]
        labels = [-100] * len(prompt) + completion
        return {"input_ids": torch.tensor([prompt + completion]), "labels": torch.tensor([labels])}

    arguments = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0.01}
    made = trainer(arguments, noise_multiplier=1e-9, units="user", peft_config=peft.LoraConfig(init_lora_weights=False))
    trained = [parameter for parameter in made.model.parameters() if parameter.requires_grad]
    alone = gradients_by_loop(made.model, lambda m, b: m(**b).loss, map(example, dialogues(12)))
    before = parameters_to_vector(trained).detach().clone()
    made.train()
    expected = clipped_sum(alone.view(3, 4, -1).mean(0), 0.01) / 4
    assert_near((before - parameters_to_vector(trained)).double(), expected, 1e-3)


def test_trls_exact_figures_reach_the_caller_but_no_log(trainer):
    made = trainer({"logging_steps": 1, "eval_strategy": "steps"}, epsilon=3, eval_dataset=dialogues(3, " e"))
    made.train()
    assert "eval_mean_token_accuracy" in made.evaluate()
    logged = json.dumps(made.state.log_history)
    assert "loss" in logged
    assert not [name for name in ("accuracy", "entropy", "num_tokens", "eval_") if name in logged]


@pytest.mark.parametrize("name", ["packing", "padding_free"])
def test_joining_records_is_refused(trainer, name):
    with pytest.raises(hg.SettingError, match=name):
        trainer({name: True}, epsilon=3)


@pytest.mark.filterwarnings("error::hushgrad.SlowPathWarning")
@pytest.mark.parametrize("loss_type", ["nll", "chunked_nll"])
def test_the_published_size_does_not_tell_how_many_records_were_too_long(trainer, loss_type):
    arguments = {"max_length": 3, "loss_type": loss_type, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0.01}
    assert trainer(arguments, epsilon=3).guarantee.dataset_size == 12
    # Such a record adds nothing, and does not take its user's other records with it.
    made = trainer(arguments, noise_multiplier=1e-9, units="user")
    records = [
        (row["user"], {key: torch.tensor([row[key]]) for key in ("input_ids", "labels")}) for row in made.train_dataset
    ]
    assert {example["input_ids"].shape[1] for _, example in records} == {3}
    labelled = [(user, example) for user, example in records if (example["labels"] >= 0).any()]
    alone = gradients_by_loop(made.model, lambda m, b: m(**b).loss, [example for _, example in labelled])
    expected = clipped_sum(by_unit(alone, torch.tensor([user for user, _ in labelled])), 0.01) / 4
    before = parameters_to_vector(made.model.parameters()).detach().clone()
    made.train()
    assert_near((before - parameters_to_vector(made.model.parameters())).double(), expected, 1e-3)
