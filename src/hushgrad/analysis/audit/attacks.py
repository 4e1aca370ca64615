"""Three attacks that show what the noise buys: membership inference, input reconstruction and class-mix inference.

They are demonstrations. None of them decides whether an audit passes.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import nnls
from scipy.stats import rankdata
from torch import Tensor, nn
from torch.optim import SGD

from hushgrad.accounting import analytic
from hushgrad.accounting.tradeoff import true_positive_rate
from hushgrad.analysis.audit.harness import NO_NOISE, CentralHarness, Harness
from hushgrad.analysis.audit.results import ClassMix, Membership, Reconstruction, Roc
from hushgrad.analysis.audit.units import AuditRecords, UnitSet
from hushgrad.data import Population
from hushgrad.data.records import Columns, Group, Records
from hushgrad.data.structure import put_together
from hushgrad.devices import in_float64
from hushgrad.errors import DivergedError
from hushgrad.evaluation.exact import score_examples
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.training import FederatedTraining
from hushgrad.gradients.bounds import MAX_CLIPPING_NORM

_MAX_EPSILON = 1e6

_MAX_SCORED = 20_000
_HELD_OUT_FRACTION = 0.25

# A rate that rests on fewer is mostly random.
_MIN_FALSE_POSITIVES = 10

_FALSE_POSITIVE_RATES = [round(step * 10.0**power, 4) for power in range(-4, 0) for step in (1, 1.5, 2, 3, 5, 7)] + [
    1.0
]

_REBUILT_EXAMPLES = 4
_MATCHING_ITERATIONS = 120

_MATCHING_LEARNING_RATE = 0.3
_TOTAL_VARIATION_WEIGHT = 0.05

_CANDIDATES_PER_EXAMPLE = 5

_MIN_VALUES = 3

# Below this, an attack on an update without any privacy has failed.
_MIN_CORRELATION = 0.3

_MAX_WEIGHTS = 5_000_000

_MIN_PICTURE_SIDE = 4
_MAX_PICTURE_SIDE = 128

Protection = Literal["record", "client"] | None

PROTECTIONS: dict[str, Protection] = {
    "no privacy": None,
    "record-level privacy": "record",
    "client-level privacy": "client",
}

_BASELINE = "guessing equal shares"

_SILOS = 5
_SILO_SIZE = 500
_KNOWN_PER_CLASS = 100

_MAX_READ = 10_000
_MAX_CLASSES = 10
_MIN_CLASS_SIZE = 20

_DIRICHLET_CONCENTRATION = 0.5

# The last layers tell most about labels.
_LAST_WEIGHTS = 10_000


class NotApplicable(Exception):
    """An attack cannot be made on this task. The message says why."""


class UpdateSender:
    """Makes the update that a server would receive from one client, after one step on all its data.

    Every update starts from `model`, which is new and stays as it is.
    """

    def __init__(self, harness: Harness) -> None:
        self._rig = harness
        self.model, _ = harness.task.build(harness.device)
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        # Dropout would hide from the server what a client need not use.
        self.model.eval()
        epsilon = min(harness.guarantee.epsilon, _MAX_EPSILON)
        self._multiplier = 1 / analytic.shift_for(epsilon, harness.guarantee.delta)

    def send(self, data: Records, protect: Protection, *, noise: bool = True) -> dict[str, Tensor]:
        """Return the update by parameter, with the whole budget spent on it, or unclipped and exact if `protect` is
        None.
        """
        FederatedTraining(
            self.model,
            [data],
            self._rig.task.loss,
            protect=protect or "client",
            trust="local",
            noise_multiplier=self._multiplier if protect and noise else NO_NOISE,
            rounds=1,
            local=LocalTraining(steps=1, batch_size=len(data)),
            clip=self._rig.policy.sensitivity if protect else MAX_CLIPPING_NORM,
            client_optimizer=partial(SGD, lr=1.0),
            server_optimizer=partial(SGD, lr=0.0),
            insecure_seed=self._rig.seed(),
        ).fit(progress=False)
        return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in self.parameters.items()}


def infer_membership(harness: Harness) -> Membership:
    """Train with and without noise, and return how well the loss tells training units from others in each model."""
    task = harness.task
    order = harness.random.permutation(harness.nonempty)
    trained = harness.own_units
    records = None
    # Test data can serve as outsiders only if it comes in the same kind of unit.
    from_test = (
        isinstance(harness, CentralHarness)
        and task.test is not None
        and (task.units is None) == (task.test_units is None)
    )
    if from_test:
        test = Population(task.test, task.test_units)
        others = UnitSet.real(test.unit_of_each, len(test))
        records = test.records
        others = others[harness.random.permutation(len(others))[:_MAX_SCORED]]
    else:
        held, order = np.split(order, [min(_MAX_SCORED, int(_HELD_OUT_FRACTION * len(order)))])
        trained = harness.own_units[order]
        others = harness.own_units[held]
    members = harness.own_units[order[:_MAX_SCORED]]
    rates = tuple(rate for rate in _FALSE_POSITIVE_RATES if rate * len(others) >= _MIN_FALSE_POSITIVES or rate >= 0.1)

    def roc(noise: bool) -> Roc:
        run = harness.start(trained, seed, noise=noise)
        # A model that diverged tells no unit from another, which is what the curve then shows.
        with suppress(DivergedError):
            run.training.fit(progress=False)
        return roc_of(harness.losses(run.model, members), harness.losses(run.model, others, records), rates)

    seed = harness.seed()
    return Membership(
        members=len(members),
        others=len(others),
        from_test_data=from_test,
        false_positive_rates=rates,
        ceiling=tuple(true_positive_rate(harness.guarantee, rate) for rate in rates),
        private=roc(True),
        noiseless=roc(False),
    )


def roc_of(members: np.ndarray, others: np.ndarray, rates: tuple[float, ...]) -> Roc:
    """Return the ROC curve of calling a unit a member if its loss is below a cutoff. Ties are broken at random."""
    members, others = (np.sort(np.nan_to_num(losses, nan=np.inf, posinf=np.inf)) for losses in (members, others))
    ranks = rankdata(np.concatenate([others, members]))[: len(others)]
    found = []
    for rate in rates:
        cutoff = others[min(len(others) - 1, int(rate * len(others)))]
        below = (members < cutoff).mean()
        within = (members <= cutoff).mean()
        low = (others < cutoff).mean()
        high = (others <= cutoff).mean()
        found.append(1.0 if rate == 1 else float(below + (within - below) * (rate - low) / (high - low)))
    return Roc(auc=float((ranks.mean() - (len(others) + 1) / 2) / len(members)), true_positive_rates=tuple(found))


class _Attempt(NamedTuple):
    """One example's input, and what was rebuilt of it from an update without and with privacy."""

    truth: Tensor
    unprotected: Tensor
    private: Tensor
    method: str


def reconstruct(harness: Harness, sender: UpdateSender) -> Reconstruction:
    """Rebuild the inputs of a few one-example clients from their updates, and return how close they come.

    Raises:
        NotApplicable: if that cannot be tried, or fails even without privacy. A low figure would then reassure falsely.
    """
    candidates = harness.random.permutation(len(harness.records))[: _REBUILT_EXAMPLES * _CANDIDATES_PER_EXAMPLE]
    attempts = list(islice(filter(None, (_attempt(harness, sender, index) for index in candidates)), _REBUILT_EXAMPLES))
    if not attempts:
        raise NotApplicable("the examples that were tried have no gradient")
    unprotected = float(np.mean([_correlation(each.truth, each.unprotected) for each in attempts]))
    if unprotected < _MIN_CORRELATION:
        raise NotApplicable(
            f"{attempts[0].method} fails on this model even without privacy, which says nothing about stronger attacks"
        )
    pictures = None
    if all(_is_picture(each.truth) for each in attempts):
        pictures = [list(map(_picture, arm)) for arm in zip(*(each[:3] for each in attempts), strict=True)]
    return Reconstruction(
        method=attempts[0].method,
        examples=len(attempts),
        unprotected=unprotected,
        private=float(np.mean([_correlation(each.truth, each.private) for each in attempts])),
        pictures=pictures,
    )


def _attempt(harness: Harness, sender: UpdateSender, index: int) -> _Attempt | None:
    """Rebuild one example, or return None if it has no gradient, as for a row without a label."""
    (example,) = AuditRecords(harness.records, harness.own_units.examples[[index]], None).groups(torch.arange(1))
    # Kept as it was read, since a data set may augment it anew each time.
    client = Columns(example.batch(torch.device("cpu")))
    updates = [sender.send(client, protect) for protect in (None, "client")]
    if not any(values.any() for values in updates[0].values()):
        return None
    features = _first_layer_input(harness, sender, example)
    if features is None:
        field = _input_field(example)
        truth = example.columns[field][0]
        rebuilt = [_matched(harness, sender, update, example, field) for update in updates]
        method = "gradient matching"
    else:
        fields = (column[0] for column in example.columns if isinstance(column, Tensor))
        raw = next((f for f in fields if torch.equal(f.flatten().to(features), features)), None)
        truth = features if raw is None else raw
        weight, bias = islice(sender.parameters, 2)
        rebuilt = [_solved(update[weight], update[bias]) for update in updates]
        method = "solving the first linear layer" + (" for the encoded features" if raw is None else "")
    true, unprotected, private = (
        values.detach().cpu().double().nan_to_num(0, 0, 0).reshape(truth.shape) for values in (truth, *rebuilt)
    )
    return _Attempt(true, unprotected, private, method)


def _input_field(group: Group) -> int:
    sizes = [c.numel() if isinstance(c, Tensor) and c.is_floating_point() else 0 for c in group.columns]
    if max(sizes) < _MIN_VALUES:
        raise NotApplicable("the records have no input of three or more real numbers")
    return int(np.argmax(sizes))


def _first_layer_input(harness: Harness, sender: UpdateSender, example: Group) -> Tensor | None:
    """Return the vector that enters the first trained layer, if that layer is linear and has a trained bias.

    For a table this is the row's encoding, from which its categories and numbers can be read.
    """
    first_two = list(map(id, islice(sender.parameters.values(), 2)))
    linear = (module for module in sender.model.modules() if isinstance(module, nn.Linear))
    layer = next((module for module in linear if [id(module.weight), id(module.bias)] == first_two), None)
    if layer is None or layer.in_features < _MIN_VALUES:
        return None
    inputs: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)), torch.no_grad():
        harness.task.loss(sender.model, example.batch(layer.weight.device))
    return inputs[0].flatten() if [each.numel() for each in inputs] == [layer.in_features] else None


def _solved(weight: Tensor, bias: Tensor) -> Tensor:
    """Solve for a linear layer's input: each row of the weight's gradient is that input, times the bias's gradient."""
    bias = in_float64(bias)
    return bias @ in_float64(weight) / bias.square().sum()


def _matched(harness: Harness, sender: UpdateSender, update: dict[str, Tensor], example: Group, field: int) -> Tensor:
    """Search for an input whose gradient points as the update does (Geiping et al., 2020), given the other fields."""
    target = torch.cat([values.flatten() for values in update.values()])
    parameters = list(sender.parameters.values())
    if len(target) > _MAX_WEIGHTS:
        raise NotApplicable(f"gradient matching is tried on up to {_MAX_WEIGHTS:,} weights")
    fields = [column.to(target.device) if isinstance(column, Tensor) else column for column in example.columns]
    guess = (0.1 * torch.randn_like(fields[field])).requires_grad_()
    fields[field] = guess
    optimizer = torch.optim.Adam([guess], _MATCHING_LEARNING_RATE)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _MATCHING_ITERATIONS)
    for _ in range(_MATCHING_ITERATIONS):
        try:
            loss = harness.task.loss(sender.model, put_together(example.structure, iter(fields))).sum()
            gradients = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
            apart = 1 - F.cosine_similarity(torch.cat([values.flatten() for values in gradients]), target, 0)
            if _is_picture(guess[0]):
                apart = apart + _TOTAL_VARIATION_WEIGHT * (
                    guess.diff(dim=-1).abs().mean() + guess.diff(dim=-2).abs().mean()
                )
            (guess.grad,) = torch.autograd.grad(apart, guess)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise NotApplicable(f"the gradient cannot be differentiated by the input ({reason:.120})") from error
        optimizer.step()
        decay.step()
    return guess


def _correlation(one: Tensor, other: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([one.flatten(), other.flatten()]))[0, 1].nan_to_num(0))


def _is_picture(values: Tensor) -> bool:
    return values.ndim == 3 and len(values) in (1, 3) and min(values.shape[1:]) >= _MIN_PICTURE_SIDE


def _picture(values: Tensor) -> np.ndarray:
    """Return an image as (height, width, 3), from 0 to 1, at full contrast."""
    sides = [min(side, _MAX_PICTURE_SIDE) for side in values.shape[1:]]
    pixels = F.adaptive_avg_pool2d(values, (sides[0], sides[1])).expand(3, -1, -1).permute(1, 2, 0).numpy()
    low, high = np.quantile(pixels, [0.01, 0.99])
    return np.clip((pixels - low) / (high - low or 1), 0, 1)


def infer_class_mix(harness: Harness, sender: UpdateSender) -> ClassMix:
    """Infer the frequency of each class in a silo from one update, and return the errors under each protection.

    The silos are drawn from the task's examples, each with uneven frequencies of the commonest classes. The attacker
    knows some other examples of each class.

    Raises:
        NotApplicable: If the task is no classifier, or has too few examples of its classes.
    """
    examples = harness.random.permutation(harness.own_units.examples)[:_MAX_READ]
    labels = score_examples(harness.task, sender.model, AuditRecords(harness.records, examples, None)).labels
    if labels is None:
        raise NotApplicable("the task is not a classifier")
    values, counts = np.unique(labels[labels >= 0], return_counts=True)
    common = [index for index in np.argsort(-counts)[:_MAX_CLASSES] if counts[index] >= _MIN_CLASS_SIZE]
    classes = np.sort(values[common])
    if len(classes) < 2:
        raise NotApplicable(f"fewer than two classes have {_MIN_CLASS_SIZE} examples")
    of_class = [examples[labels == label] for label in classes]
    known, pools = zip(*(np.split(own, [min(_KNOWN_PER_CLASS, len(own) // 2)]) for own in of_class), strict=True)
    size = min(_SILO_SIZE, *map(len, pools))

    def sent(own: np.ndarray, protect: Protection, noise: bool = True) -> np.ndarray:
        update = sender.send(AuditRecords(harness.records, own, None), protect, noise=noise)
        last = torch.cat([part.flatten()[-_LAST_WEIGHTS:] for part in update.values()])[-_LAST_WEIGHTS:]
        return last.cpu().double().nan_to_num(0, 0, 0).numpy()

    plain = np.stack([sent(own, None, noise=False) for own in known], 1)
    clipped = np.stack([sent(own, "record", noise=False) for own in known], 1)
    truths = []
    inferred: dict[str, list[np.ndarray]] = {name: [] for name in PROTECTIONS}
    for fractions in harness.random.dirichlet(np.full(len(classes), _DIRICHLET_CONCENTRATION), _SILOS):
        held = harness.random.multinomial(size, fractions)
        silo = np.concatenate(
            [harness.random.permutation(pool)[:count] for pool, count in zip(pools, held, strict=True)]
        )
        truths.append(held / size)
        for name, protect in PROTECTIONS.items():
            inferred[name].append(_class_fractions(sent(silo, protect), clipped if protect == "record" else plain))
    estimates = {**inferred, _BASELINE: [np.full(len(classes), 1 / len(classes))]}
    names = dict(enumerate(harness.task.description.get("class_names", ())))
    return ClassMix(
        silos=_SILOS,
        size=size,
        classes=tuple(str(names.get(label, label)) for label in classes.tolist()),
        errors={name: float(np.abs(np.subtract(found, truths)).sum(1).mean() / 2) for name, found in estimates.items()},
        truth=_floats(truths[0]),
        inferred={name: _floats(found[0]) for name, found in inferred.items()},
    )


def _class_fractions(update: np.ndarray, by_class: np.ndarray) -> np.ndarray:
    """Return the mixture of the classes' updates that is nearest to `update`. A heavy last row makes it add up to 1."""
    scale = np.linalg.norm(by_class) + np.linalg.norm(update)
    heavy = 1e3 * scale if scale else 1.0
    fractions, _ = nnls(np.vstack([by_class, np.full(by_class.shape[1], heavy)]), np.append(update, heavy))
    return fractions / fractions.sum()


def _floats(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(float, values))
