"""Inferring how much of each class a silo holds, from one update and some other examples of each class."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.optimize import nnls

from hushgrad.analysis.audit.harness import Rig
from hushgrad.analysis.audit.results import ClassMix
from hushgrad.analysis.audit.units import Played
from hushgrad.analysis.audit.updates import Sender, Unsuited
from hushgrad.analysis.experiments.scores import score_examples

PROTECTIONS = {"no privacy": None, "record-level privacy": "record", "client-level privacy": "client"}
GUESS = "guessing equal shares"

_SILOS, _SILO_SIZE, _KNOWN = 5, 500, 100
_MOST_READ, _MOST_CLASSES, _FEWEST_OF_A_CLASS = 10_000, 10, 20
_UNEVENNESS = 0.5
# The last layers tell most about labels.
_LAST_WEIGHTS = 10_000


def infer_class_mix(rig: Rig, sender: Sender) -> ClassMix:
    """On silos that are drawn from the task's examples, each with uneven shares of the commonest classes."""
    examples = rig.random.permutation(rig.everyone.examples)[:_MOST_READ]
    labels = score_examples(rig.task, sender.model, Played(rig.records, examples, None)).labels
    if labels is None:
        raise Unsuited("the task is not a classifier")
    values, counts = np.unique(labels[labels >= 0], return_counts=True)
    common = [place for place in np.argsort(-counts)[:_MOST_CLASSES] if counts[place] >= _FEWEST_OF_A_CLASS]
    if len(classes := np.sort(values[common])) < 2:
        raise Unsuited(f"fewer than two classes have {_FEWEST_OF_A_CLASS} examples")
    of_class = [examples[labels == label] for label in classes]
    known, pools = zip(*(np.split(own, [min(_KNOWN, len(own) // 2)]) for own in of_class), strict=True)
    size = min(_SILO_SIZE, *map(len, pools))

    def sent(own: np.ndarray, protect: str | None, noise: bool = True) -> np.ndarray:
        update = sender.send(Played(rig.records, own, None), protect, noise=noise)
        last = torch.cat([part.flatten()[-_LAST_WEIGHTS:] for part in update.values()])[-_LAST_WEIGHTS:]
        return last.cpu().double().nan_to_num(0, 0, 0).numpy()

    plain, clipped = (np.stack([sent(own, protect, False) for own in known], 1) for protect in (None, "record"))
    truths, inferred = [], {name: list[np.ndarray]() for name in PROTECTIONS}
    for shares in rig.random.dirichlet(np.full(len(classes), _UNEVENNESS), _SILOS):
        held = rig.random.multinomial(size, shares)
        silo = np.concatenate([rig.random.permutation(pool)[:count] for pool, count in zip(pools, held, strict=True)])
        truths.append(held / size)
        for name, protect in PROTECTIONS.items():
            inferred[name].append(_shares(sent(silo, protect), clipped if protect == "record" else plain))
    estimates = {**inferred, GUESS: [np.full(len(classes), 1 / len(classes))]}
    names = dict(enumerate(rig.task.description.get("class_names", ())))
    return ClassMix(
        silos=_SILOS,
        size=size,
        classes=tuple(str(names.get(label, label)) for label in classes.tolist()),
        errors={name: float(np.abs(np.subtract(found, truths)).sum(1).mean() / 2) for name, found in estimates.items()},
        truth=_floats(truths[0]),
        inferred={name: _floats(found[0]) for name, found in inferred.items()},
    )


def _shares(update: np.ndarray, by_class: np.ndarray) -> np.ndarray:
    """The mixture of the classes' updates that comes nearest. A heavy last row makes the shares add up to 1."""
    heavy = 1e3 * (np.linalg.norm(by_class) + np.linalg.norm(update)) or 1.0
    shares, _ = nnls(np.vstack([by_class, np.full(by_class.shape[1], heavy)]), np.append(update, heavy))
    return shares / shares.sum()


def _floats(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(float, values))
