"""The peak tensor memory of training a Llama of 100M weights with AdamW: in one process, and on sharded ranks.

Run `python benchmarks/speed/sharded_memory.py [RANKS]`. It runs on the CPU over gloo. The peak is that of PyTorch's own
allocator, from before the model is made until the first step has ended, checks before the step included.
"""

import multiprocessing
import sys
import tempfile
import warnings
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import hushgrad as hg

CONFIG = LlamaConfig(
    vocab_size=4096, hidden_size=1024, intermediate_size=2816, num_hidden_layers=7, num_attention_heads=8
)
EXAMPLES = 8
TOKENS = 8


def loss(model, tokens):
    return F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none").mean(1)


def make_model(sharded):
    """A model that is too large for one device is made without values, sharded, and only then filled."""
    with torch.device("meta"):
        model = LlamaForCausalLM(CONFIG)
    for module in (*model.model.layers, model) if sharded else ():
        fully_shard(module)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(CONFIG)
    with torch.no_grad():
        for parameter in model.parameters():
            (parameter.to_local() if sharded else parameter).uniform_(-0.03, 0.03)
    return model


def measure(rank, size, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", hg.UtilityWarning)
    if size > 1:
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    tokens = torch.randint(CONFIG.vocab_size, (EXAMPLES, TOKENS), generator=torch.Generator().manual_seed(0))
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        model = make_model(sharded=size > 1)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        run = hg.PrivateTraining(model, optimizer, tokens, loss, noise_multiplier=1, steps=2, batch_size=EXAMPLES)
        next(iter(run))
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    Path(folder, f"{size}-{rank}").write_text(str(peak))
    if size > 1:
        dist.barrier()
    else:
        print(f"{sum(parameter.numel() for parameter in model.parameters()):,} weights")


def peaks(size, folder):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=measure, args=(rank, size, folder)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return [int(Path(folder, f"{size}-{rank}").read_text()) for rank in range(size)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (alone,) = peaks(1, folder)
        print(f"one process: {alone / 2**20:,.0f} MiB", flush=True)
        for rank, peak in enumerate(peaks(int(sys.argv[1]) if len(sys.argv) > 1 else 4, folder)):
            print(f"rank {rank}: {peak / 2**20:,.0f} MiB, {peak / alone:.0%} of one process")
