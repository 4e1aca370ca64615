"""Hugging Face models, unmodified and with LoRA, equal the per-example loop on the batched path."""

import peft
import pytest
import torch
import transformers as hf
from reference import assert_matches_loop, snapshot

import hushgrad as hg

B, T, VOCABULARY = 5, 7, 90
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def text():
    mask = torch.arange(T) < torch.tensor([T, 3, T, 5, 2])[:, None]
    tokens = torch.randint(1, VOCABULARY, (B, T)) * mask
    labels = tokens.masked_fill(~mask, -100)
    labels[-1] = -100
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def gpt2(**settings):
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, n_positions=16, **settings)
    return hf.GPT2LMHeadModel(config), text()


def bert(**settings):
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **SMALL, **settings)), text()


def bert_classifier(**settings):
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=VOCABULARY, **SMALL, **settings))
    return model, {**text(), "labels": torch.randint(2, (B,))}


def llama(**settings):
    config = hf.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, tie_word_embeddings=True, **SMALL, **settings)
    return hf.LlamaForCausalLM(config), text()


def t5(**settings):
    config = hf.T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
        **settings,
    )
    return hf.T5ForConditionalGeneration(config), text()


def vit(**settings):
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=12, patch_size=4, **SMALL, **settings))
    return model, {"pixel_values": torch.randn(B, 3, 12, 12), "labels": torch.randint(2, (B,))}


MODELS = [gpt2, bert, bert_classifier, llama, t5, vit]


def own_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("build", MODELS)
def test_model_equals_the_loop(build, attention):
    model, batch = build(attn_implementation=attention)
    assert_matches_loop(model.eval(), own_loss, batch)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("build", MODELS)
def test_lora_equals_the_loop(build):
    model, batch = build()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    assert_matches_loop(model.eval(), own_loss, batch)


@pytest.mark.parametrize("attach_first", [True, False])
def test_lora_trains_whether_attached_before_or_after_the_model_is_moved(attach_first):
    model, batch = llama()
    place = ("cuda" if torch.cuda.is_available() else "cpu", torch.float64)
    model = peft.get_peft_model(model if attach_first else model.to(*place), peft.LoraConfig(r=2))
    model = model.to(*place) if attach_first else model
    before = snapshot(model)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    hg.PrivateTraining(model, optimizer, batch, own_loss, noise_multiplier=1, steps=2).fit()
    moved = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert moved == {name for name in before if "lora_" in name} != set()


@pytest.mark.parametrize("build", [gpt2, bert, vit])
def test_training_biases_alone_equals_the_loop(build):
    model, batch = build()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    assert_matches_loop(model.eval(), own_loss, batch)


@pytest.mark.parametrize("build", MODELS)
def test_training_mode_stays_on_the_batched_path_without_reruns(build, monkeypatch):
    monkeypatch.delattr("hushgrad.gradients.branches.Branches.rerun")
    model, batch = build()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 1e-12
        for name in ("dropout", "dropout_prob", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 1e-12)
    assert_matches_loop(model.train(), own_loss, batch)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_is_exact(reentrant):
    model, batch = gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches_loop(model.train(), own_loss, batch, cautious=True)
