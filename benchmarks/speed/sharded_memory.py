"""The peak memory of training a Llama of 100M weights with AdamW: in one process, and on sharded ranks.

Run `python benchmarks/speed/sharded_memory.py [RANKS]` on Linux. It uses the CPU and gloo. The figure is how far a
process's peak resident memory rises from before the model is made until the first step has ended, so it counts every
tensor and buffer. PyTorch's profiler would not do: it misses what gloo's threads free.
"""

import ctypes
import multiprocessing
import resource
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import hushgrad as hg

LARGE = {"vocab_size": 5120, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 7}
TINY = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
M_MMAP_THRESHOLD = -3
EXAMPLES = 8
TOKENS = 8


def loss(model, tokens):
    return F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none").mean(1)


def make_model(config, sharded):
    """A model that is too large for one device is made without values, sharded, and only then filled."""
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    for module in (*model.model.layers, model) if sharded else ():
        fully_shard(module)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            (parameter.to_local() if sharded else parameter).uniform_(-0.03, 0.03)
    return model


def first_step(sizes, sharded):
    """Train for one step, and return the number of weights and the peak of resident memory so far, in bytes."""
    config = LlamaConfig(**sizes, num_attention_heads=8)
    tokens = torch.randint(config.vocab_size, (EXAMPLES, TOKENS), generator=torch.Generator().manual_seed(0))
    model = make_model(config, sharded)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    next(iter(hg.PrivateTraining(model, optimizer, tokens, loss, noise_multiplier=1, steps=2, batch_size=EXAMPLES)))
    return model.num_parameters(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def measure(rank, size, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", hg.UtilityWarning)
    if size > 1:
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 18)  # A freed tensor then goes back to the system at once.
    _, before = first_step(TINY, sharded=size > 1)
    weights, peak = first_step(LARGE, sharded=size > 1)
    Path(folder, f"{size}-{rank}").write_text(str(peak - before))
    if size > 1:
        dist.barrier()
    else:
        print(f"{weights:,} weights")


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
