"""What the benchmarks run: the five reference workloads, and a wider set of shapes and models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import workloads
from torch import nn


@dataclass(frozen=True)
class Case:
    """`build` gives a model from inputs to logits, and a batch `(inputs, labels)` to repeat or cut to size."""

    build: Callable
    batch_size: int


class _Logits(nn.Module):
    """A Hugging Face model as a function of one tensor. Token 0 is padding.

    Positions are given per example because Opacus needs that.
    """

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        if x.is_floating_point():
            return self.model(x).logits
        places = torch.arange(x.shape[1], device=x.device).expand_as(x)
        return self.model(input_ids=x, attention_mask=x != 0, position_ids=places).logits


def decoder(tokens):
    return workloads.Decoder(length=tokens), (torch.randint(8192, (64, tokens)), torch.randint(8192, (64, tokens)))


def distilgpt2(lora):
    """The architecture of distilgpt2; time does not depend on the weights."""
    import peft
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    return _Logits(model), (torch.randint(1, 50257, (16, 64)), torch.randint(50257, (16, 64)))


class _CausalLogits(_Logits):
    """A language model on texts without padding, which need no mask."""

    def forward(self, x):
        return self.model(input_ids=x, position_ids=torch.arange(x.shape[1], device=x.device).expand_as(x)).logits


def _in_bfloat16(model, tokens):
    texts = torch.randint(model.config.vocab_size, (2, 64, tokens))
    return _CausalLogits(model.bfloat16()), tuple(texts)


def gpt2(tokens):
    """The architecture of GPT-2, with 124M parameters in bfloat16 and no dropout."""
    import transformers

    config = transformers.GPT2Config(use_cache=False, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return _in_bfloat16(transformers.GPT2LMHeadModel(config), tokens)


def llama_lora(tokens):
    """A Llama of 1.1B parameters in bfloat16, with adapters of rank 16 on its attention."""
    import peft
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes))
    adapters = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    return _in_bfloat16(peft.get_peft_model(model, adapters), tokens)


def masked_bert():
    """An 11M-parameter BERT on padded sentences, with 15% of the tokens to predict."""
    import transformers

    config = transformers.BertConfig(
        hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
    )
    tokens = torch.randint(1, 30522, (32, 64)) * (torch.arange(64) < torch.randint(32, 65, (32, 1)))
    labels = tokens.masked_fill((torch.rand(32, 64) > 0.15) | (tokens == 0), -100)
    return _Logits(transformers.BertForMaskedLM(config)), (tokens, labels)


def vit():
    """A 2.7M-parameter vision transformer on 32x32 images."""
    import transformers

    sizes = {"hidden_size": 192, "num_hidden_layers": 6, "num_attention_heads": 3, "intermediate_size": 768}
    config = transformers.ViTConfig(image_size=32, patch_size=4, num_labels=10, **sizes)
    model = transformers.ViTForImageClassification(config)
    return _Logits(model), (torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))


class _Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(10_000, 128), nn.LSTM(128, 256, batch_first=True)
        self.head = nn.Linear(256, 2)

    def forward(self, x):
        return self.head(self.lstm(self.words(x))[0].mean(1))


def lstm():
    return _Reader(), (torch.randint(10_000, (128, 64)), torch.randint(2, (128,)))


def depthwise():
    """Four depthwise-separable blocks, as in MobileNet, on 32x32 images."""
    layers = [nn.Conv2d(3, 32, 3, 1, 1)]
    for before, after, stride in ((32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2)):
        layers += [nn.Conv2d(before, before, 3, stride, 1, groups=before), nn.ReLU()]
        layers += [nn.Conv2d(before, after, 1), nn.GroupNorm(8, after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    return model, (torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))


def conv1d():
    """A classifier of signals with 12 channels and 1,000 samples, the shape of an electrocardiogram."""
    layers = []
    for before, after in ((12, 32), (32, 64), (64, 128)):
        layers += [nn.Conv1d(before, after, 7, 2, 3), nn.GroupNorm(8, after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 5))
    return model, (torch.randn(64, 12, 1000), torch.randint(5, (64,)))


def wide_mlp():
    """Three layers of 1,024 units with LayerNorm."""
    layers = []
    for before in (512, 1024, 1024):
        layers += [nn.Linear(before, 1024), nn.LayerNorm(1024), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(1024, 10)), (torch.randn(512, 512), torch.randint(10, (512,)))


REFERENCE = {
    "mlp": Case(workloads.mlp, 512),
    "cnn": Case(workloads.cnn, 512),
    "resnet": Case(workloads.resnet, 64),
    "transformer": Case(workloads.transformer, 32),
    "embedding": Case(workloads.embedding, 256),
}
WIDER = {
    **{
        f"{name}-batch-{size}": Case(REFERENCE[name].build, size) for name in ("mlp", "cnn") for size in (16, 128, 8192)
    },
    **{f"decoder-{n}-tokens": Case(partial(decoder, n), size) for n, size in ((16, 64), (128, 16), (512, 8))},
    "distilgpt2": Case(partial(distilgpt2, lora=False), 16),
    "distilgpt2-lora": Case(partial(distilgpt2, lora=True), 16),
    "masked-bert": Case(masked_bert, 32),
    "lstm": Case(lstm, 128),
    "vit": Case(vit, 64),
    "depthwise": Case(depthwise, 64),
    "conv1d": Case(conv1d, 64),
    "wide-mlp": Case(wide_mlp, 512),
}
# These need a GPU, or priced_step.py.
LARGE = {
    **{f"gpt2-{tokens}-tokens": Case(partial(gpt2, tokens), 64) for tokens in (128, 512)},
    "llama-lora-128-tokens": Case(partial(llama_lora, 128), 64),
    "llama-lora-512-tokens": Case(partial(llama_lora, 512), 16),
}


def choose(parser):
    """Parse the command line, and give its options and the cases that it names."""
    every_case = REFERENCE | WIDER | LARGE
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(every_case)}")
    parser.add_argument("--wider", action="store_true", help="run the wider set instead of the reference workloads")
    parser.add_argument("--large", action="store_true", help="likewise, the language models that need a GPU")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    names = options.cases or (LARGE if options.large else WIDER if options.wider else REFERENCE)
    return options, {name: every_case[name] for name in names}


def prepared(case, rows, device):
    """The case's model, and `rows` examples, on `device`."""
    model, batch = case.build()
    order = torch.arange(rows) % len(batch[0])
    return model.to(device), tuple(field[order].to(device) for field in batch)
