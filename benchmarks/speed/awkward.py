"""Time a clipped sum of the kinds of model that `vmap` cannot run as they are, beside an ordinary pass and a loop.

Each sum is checked against the loop. Times are CPU time on one thread, as multiples of an ordinary forward and backward
pass of the same model. The compiled model is held against the clipped sum of the same model uncompiled.
"""

from functools import partial

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from zoo import print_table


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, outputs))


def classifier_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def compiled():
    batch = torch.randn(256, 64), torch.randint(10, (256,))
    return torch.compile(network(64, 10), backend="aot_eager"), batch, classifier_loss


def gradient_penalty():
    def loss(critic, batch):
        real, made = batch
        middle = torch.lerp(real, made, 0.5).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(middle).sum(), middle, create_graph=True)
        return (critic(made) - critic(real)).mean() + (slopes.norm(dim=1) - 1).square().mean()

    return network(64, 1), (torch.randn(256, 64), torch.randn(256, 64)), loss


def next_token_loss(model, batch):
    return model(input_ids=batch[0], labels=batch[0], use_cache=False).loss


def adapted_llama(prepare, loss=next_token_loss, quantised=None):
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **sizes))
    for block in model.model.layers if quantised else ():
        for name, layer in list(block.named_modules()):
            if isinstance(layer, nn.Linear):
                block.set_submodule(name, quantised(layer))
    prepare(model)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    return model.train(), (torch.randint(1000, (16, 64)),), loss


def distilled_loss(model, batch):
    with model.disable_adapter(), torch.no_grad():
        reference = model(input_ids=batch[0], use_cache=False).logits
    return F.mse_loss(model(input_ids=batch[0], use_cache=False).logits, reference)


def in_bits(bits, layer):
    import bitsandbytes

    kinds = {4: bitsandbytes.nn.Linear4bit, 8: partial(bitsandbytes.nn.Linear8bitLt, has_fp16_weights=False)}
    quantised = kinds[bits](layer.in_features, layer.out_features, bias=False)
    quantised.load_state_dict(layer.state_dict())
    return quantised.to("cpu")


def quantised_llama(bits):
    return adapted_llama(
        lambda model: setattr(model, f"is_loaded_in_{bits}bit", True), quantised=partial(in_bits, bits)
    )


def boolean_mask():
    def loss(model, batch):
        tokens, labels, chosen = batch
        return F.cross_entropy(model[1](model[0](tokens)[chosen]), labels[chosen], reduction="sum")

    batch = torch.randn(64, 32, 64), torch.randint(500, (64, 32)), torch.rand(64, 32) < 0.3
    return nn.ModuleList([network(64, 256), nn.Linear(256, 500)]), batch, loss


def packed_sequences():
    def loss(model, batch):
        packed = nn.utils.rnn.pack_padded_sequence(batch[0], batch[1], batch_first=True, enforce_sorted=False)
        return F.cross_entropy(model[1](model[0](packed)[1][0]), batch[2])

    batch = torch.randn(64, 48, 64), torch.randint(12, 49, (64,)), torch.randint(5, (64,))
    return nn.ModuleList([nn.GRU(64, 128, batch_first=True), nn.Linear(128, 5)]), batch, loss


KINDS = {
    "compiled": compiled,
    "gradient-penalty": gradient_penalty,
    "input-gradients": partial(adapted_llama, lambda model: model.enable_input_require_grads()),
    "adapters-off": partial(adapted_llama, lambda _: None, distilled_loss),
    "checkpointing": partial(adapted_llama, lambda model: model.gradient_checkpointing_enable()),
    "4-bit": partial(quantised_llama, 4),
    "8-bit": partial(quantised_llama, 8),
    "boolean-mask": boolean_mask,
    "packed-sequences": packed_sequences,
}


if __name__ == "__main__":
    print_table(KINDS, __doc__)
