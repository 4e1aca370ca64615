"""Time a private step on examples that all differ in shape, as a multiple of a plain loop that only clips and adds.

Times are CPU time on one thread. The graph networks need torch_geometric.
"""

import warnings
from functools import partial

import peft
import torch
import torch.nn.functional as F
import transformers
from zoo import seconds

import hushgrad as hg

EXAMPLES = 64


def graphs(name):
    import torch_geometric.nn

    def graph(nodes):
        return torch.randn(nodes, 16), torch.randint(nodes, (2, 2 * nodes)), torch.randint(2, ())

    def loss(model, batch):
        return F.cross_entropy(model(batch[0][0], batch[1][0]).mean(0, keepdim=True), batch[2])

    return getattr(torch_geometric.nn, name)(16, 64, 3, 2), [graph(10 + index) for index in range(EXAMPLES)], loss


def texts(width, lora=False):
    config = transformers.GPT2Config(vocab_size=1000, n_embd=width, n_layer=2, n_head=2, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    records = [(torch.randint(1000, (10 + index,)),) for index in range(EXAMPLES)]
    return model, records, lambda model, batch: model(input_ids=batch[0], labels=batch[0]).loss


def ratio(model, records, loss):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def loop():
        total = 0
        for record in records:
            parts = torch.autograd.grad(loss(model, [field[None] for field in record]), trained)
            gradient = torch.cat([part.flatten() for part in parts])
            total = total + gradient * (1 / gradient.norm()).clamp(max=1)

    optimizer = torch.optim.SGD(trained, 1e-4)
    steps = iter(hg.PrivateTraining(model, optimizer, records, loss, noise_multiplier=1, steps=9, batch_size=EXAMPLES))
    next(steps)
    return seconds(partial(next, steps)) / seconds(loop)


CASES = {
    "GPT-2, width 64": partial(texts, 64),
    "GPT-2, width 512": partial(texts, 512),
    "LoRA on width 256": partial(texts, 256, lora=True),
    "GCN": partial(graphs, "GCN"),
    "GraphSAGE": partial(graphs, "GraphSAGE"),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print("| Model | Over a plain loop |\n|---|---|")
    for name, build in CASES.items():
        print(f"| {name} | {ratio(*build()):.2f} |", flush=True)
