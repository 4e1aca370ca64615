"""Time a step on two one-thread ranks beside the same step on one, taking turns.

torchrun --standalone --nproc-per-node 2 benchmarks/speed/ranks.py
"""

import argparse
import statistics
import time
import warnings

import arms
import cases
import torch
import torch.distributed as dist

import hushgrad as hg

BATCHES_OF_DATA = 20


def seconds_per_step(step, count):
    dist.barrier()
    started = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - started) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--batch-size", type=int, help="in place of each case's own")
    options, chosen = cases.choose(parser)
    warnings.simplefilter("ignore", hg.UtilityWarning)
    torch.set_num_threads(1)
    for name, case in chosen.items():
        torch.manual_seed(0)
        batch_size = options.batch_size or case.batch_size
        model, data = cases.prepared(case, BATCHES_OF_DATA * batch_size, options.device)
        together = arms.hushgrad(model, data, batch_size)
        alone = arms.hushgrad(model, data, batch_size, parallel="off") if dist.get_rank() == 0 else lambda: None
        apart = arms.hushgrad(model, data, batch_size // dist.get_world_size(), parallel="off")
        rounds = [[seconds_per_step(step, 8) for step in (alone, together, apart)] for _ in range(options.rounds + 1)]
        one, several, unjoined = map(statistics.median, zip(*rounds[1:], strict=True))
        if dist.get_rank() == 0:
            print(
                f"{name}, batch {batch_size}: 1 rank {1000 * one:.1f} ms, {dist.get_world_size()} ranks "
                f"{1000 * several:.1f} ms, {one / several:.2f} times as fast ({one / unjoined:.2f} if they never met)"
            )


if __name__ == "__main__":
    main()
