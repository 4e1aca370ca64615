"""Peak tensor memory of a training step, weights included: beside an ordinary step, and at ten times the batch."""

import argparse
import gc

import arms
import cases
from measuring import peak_bytes


def peak(step, model, device):
    gc.collect()
    # Two steps, so that the gradients left by the first are counted while the second holds them.
    return peak_bytes(lambda: (step(), step()), device) + sum(parameter.nbytes for parameter in model.parameters())


def main():
    options, chosen = cases.choose(argparse.ArgumentParser(description=__doc__))
    print("| Case | Ordinary | Same microbatch | Automatic | Automatic, batch x10 |\n|---|---|---|---|---|")
    for name, case in chosen.items():
        size, device = case.batch_size, options.device
        # With as many examples as the batch size, every Poisson batch is exactly that large.
        (model, data), (_, tenfold) = cases.prepared(case, size, device), cases.prepared(case, 10 * size, device)
        ordinary = peak(arms.ordinary(model, data, size), model, device)
        ratios = [
            peak(arms.hushgrad(model, data, size, microbatch_size=size), model, device) / ordinary,
            peak(arms.hushgrad(model, data, size), model, device) / ordinary,
            peak(arms.hushgrad(model, tenfold, 10 * size), model, device) / ordinary,
        ]
        print(f"| {name} | {ordinary / 2**20:.1f} MiB | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
