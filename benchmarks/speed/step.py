"""Time a whole private step beside an ordinary step and each peer's fastest mode, interleaved.

fastDP runs if its package is on the path. A peer's cell is empty where it cannot train the whole model.
A Poisson batch varies in size, so every time is scaled to the expected batch size.
"""

import argparse
import logging
import time
import warnings

import arms
import cases
from measuring import interleaved

BATCHES_OF_DATA = 20
WARM_UP_SECONDS = 1
# A peer that is this many times slower than the other is timed only while its mode is chosen.
FAR_BEHIND = 3
# Opacus's other modes hold every example's gradient, and are left out where that would not fit.
MAX_PER_EXAMPLE_BYTES = 8 << 30


def fastest_mode(arm, modes, setup):
    """Return a peer's least seconds for each example and the mode that gave them, or None if it runs in none."""
    found = []
    for mode in modes:
        try:
            step = arm(*setup, mode)
            step()
            found.append((interleaved({mode: step}, seconds=0.5, least_rounds=1)[mode], mode))
        except Exception as error:
            logging.info("%s does not run in the mode %s: %s", arm.__name__, mode, error)
    return min(found, default=None)


def peer_modes(model, batch_size):
    """Return each peer's arm and the modes to try."""
    per_example = batch_size * sum(p.nbytes for p in model.parameters() if p.requires_grad)
    opacus_modes = arms.OPACUS_MODES if per_example <= MAX_PER_EXAMPLE_BYTES else ["ghost"]
    return {"Opacus": (arms.opacus, opacus_modes), "fastDP": (arms.fastdp, arms.FASTDP_MODES)}


def row_for(case, options):
    model, data = cases.prepared(case, BATCHES_OF_DATA * case.batch_size, options.device)
    setup = model, data, case.batch_size
    steps = {"ordinary": arms.ordinary(*setup), "hushgrad": arms.hushgrad(*setup)}
    peers = peer_modes(model, case.batch_size)
    modes = dict.fromkeys(peers)
    times = {}
    for peer, (arm, candidates) in peers.items():
        if not options.no_peers and (fastest := fastest_mode(arm, candidates, setup)):
            times[peer], modes[peer] = fastest
    for peer, seconds in times.items():
        if seconds < FAR_BEHIND * min(times.values()):
            steps[peer] = peers[peer][0](*setup, modes[peer])
    for step in steps.values():
        warm = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < warm:
            step()
    times |= interleaved(steps, options.seconds, least_rounds=3)
    ordinary = times["ordinary"]
    cells = [f"{1000 * ordinary * case.batch_size:.4g} ms", f"{times['hushgrad'] / ordinary:.2f}"]
    cells += [f"{times[peer] / ordinary:.2f} ({mode})" if mode else "" for peer, mode in modes.items()]
    rivals = [times[peer] for peer, mode in modes.items() if mode]
    return [*cells, f"{min(rivals) / times['hushgrad']:.1f}" if rivals else ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=24, help="time to spend on each case")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="say why a peer does not run")
    options, chosen = cases.choose(parser)
    logging.basicConfig(level=logging.INFO if options.verbose else logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Case | Batch | Ordinary step | Hushgrad | Opacus | fastDP | Speed-up over the faster |")
    print("|---" * 7 + "|")
    for name, case in chosen.items():
        print(f"| {name} | {case.batch_size} | {' | '.join(row_for(case, options))} |", flush=True)


if __name__ == "__main__":
    main()
