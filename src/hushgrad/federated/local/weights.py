"""One parameter as each of C clients holds it: the global weights plus factors, or a copy for each client.

Shapes: a parameter seen as a (P, Q) matrix, and R terms. `active` picks the clients that take a step.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.federated.local.sgd import Sgd
from hushgrad.gradients.factors import Dense, EmbeddingRows, Gradients, MeasuredNorms, Outer, Product, row_norms

ClientIndex = slice | Tensor

# A copy of a smaller matrix costs each client less than the passes that clients of each size would need for factors.
_MIN_FACTORED_ELEMENTS = 1 << 15


def most_terms(parameters: dict[str, Tensor]) -> int:
    """Return a bound on the terms with which any of `parameters` is still kept as factors."""
    matrices = [each for each in parameters.values() if each.ndim == 2 and each.numel() >= _MIN_FACTORED_ELEMENTS]
    return max(map(len, matrices), default=0)


class Copies:
    """How far each client's weights have moved from the global ones, in full, (C, ...)."""

    def __init__(self, start: Tensor, sgd: Sgd, moved: Tensor, velocity: Tensor) -> None:
        self._start = start.contiguous()
        self._sgd = sgd
        self._moved = moved
        self._velocity = velocity

    def values(self, active: ClientIndex) -> Tensor:
        """Return the weights of the `active` clients in full."""
        return self._moved[active] + self._start

    def linear(self, active: ClientIndex, inputs: Tensor) -> Tensor:
        """Return `F.linear` of (clients, T, Q) with each client's own matrix."""
        return F.linear(inputs, self._start.detach().requires_grad_()).baddbmm(inputs, self._moved[active].mT)

    def step(self, active: ClientIndex, gradient: Gradients) -> None:
        """Apply one gradient to each of the `active` clients."""
        sgd = self._sgd
        moved = self._moved[active]
        velocity = self._velocity[active]
        if isinstance(gradient, Outer) and not sgd.momentum and not sgd.decay:
            moved.baddbmm_(gradient.left.mT, gradient.right, alpha=-sgd.rate)
        else:
            sgd.step(moved, velocity, gradient.build().reshape(moved.shape), self._start)
        if isinstance(active, Tensor):
            self._moved[active] = moved
            self._velocity[active] = velocity

    def update(self) -> Gradients:
        """Return global minus local weights. No step may follow."""
        return Dense(self._moved.neg_())

    def nbytes(self) -> int:
        """Return the memory held for all the clients."""
        return self._moved.nbytes + self._velocity.nbytes


class Factors:
    """Each client's weights as a combination of the global ones and the terms of its gradients so far.

    A term is an outer product, or one row of a table. The clients' terms of one turn share their slots, and a
    slot that a client does not fill stays zero. Before its first step this serves for a parameter of any shape.
    """

    def __init__(self, start: Tensor, sgd: Sgd, clients: int) -> None:
        self._start = start
        self._sgd = sgd
        # The coefficient of the global weights, then those of the terms. Decay moves the first only a little from 1.
        self._weights = torch.ones(clients, 1, dtype=torch.float64)
        self._velocity = torch.zeros_like(self._weights)
        self._left = self._right = start.new_zeros(clients, 0, 0)
        self.form: type | None = None
        # The slots of the turns that are over, and those with the present one's.
        self._used = self._filling = 0

    def suits(self, gradient: Gradients, steps: float) -> bool:
        """Return whether `steps` gradients like this one are cheaper kept as terms than added to copies."""
        if self.form is not None:
            return isinstance(gradient, self.form)
        if self._start.numel() < _MIN_FACTORED_ELEMENTS:
            return False
        if isinstance(gradient, EmbeddingRows):
            return steps * gradient.indices.shape[1] <= gradient.height
        if not isinstance(gradient, Outer):
            return False
        tokens, height, width = gradient.dimensions()
        return steps * tokens * (height + width) <= height * width

    def copies(self) -> Copies:
        """Return the same weights and velocities, built in full."""
        velocity = self._built(self._velocity) if self._sgd.momentum else self._start.new_zeros(len(self._weights), 0)
        moved = self._weights.clone()
        moved[:, 0] -= 1
        return Copies(self._start, self._sgd, self._built(moved), velocity)

    def values(self, active: ClientIndex) -> Tensor:
        """Return the weights of the `active` clients in full."""
        return self._built(self._weights, active)

    def linear(self, active: ClientIndex, inputs: Tensor) -> Tensor:
        """Return `F.linear` of (clients, T, Q) with each client's own matrix."""
        terms = self._terms(self._weights, active, self._used)
        output = F.linear(inputs, self._start.detach().requires_grad_())
        assert isinstance(terms, Outer)
        if self._sgd.decay:
            output = output * self._fractions(self._weights, active)
        return output.baddbmm(inputs @ terms.right.mT, terms.left)

    def looked_up(self, active: ClientIndex, indices: Tensor, shared: Tensor) -> Tensor:
        """Return what each client's rows at `indices` (clients, T) add to the `shared` ones (clients, T, Q)."""
        terms = self._terms(self._weights, active, self._filling)
        assert isinstance(terms, EmbeddingRows)
        terms = terms.merged()
        slots = torch.searchsorted(terms.indices, indices.contiguous()).clamp_max_(self._filling - 1)
        found = terms.values.gather(1, slots[..., None].expand_as(shared))
        found.masked_fill_((terms.indices.gather(1, slots) != indices)[..., None], 0)
        return found.addcmul_(shared, self._fractions(self._weights - 1, active)) if self._sgd.decay else found

    def step(self, active: ClientIndex, gradient: Gradients, steps: float) -> None:
        """Apply one gradient to each `active` client. If there is no room, it is made for `steps` of this size."""
        assert isinstance(gradient, Outer | EmbeddingRows)
        left = gradient.left if isinstance(gradient, Outer) else gradient.indices
        right = gradient.right if isinstance(gradient, Outer) else gradient.values
        start = self._used
        stop = self._used + right.shape[1]
        if self.form is None:
            self.form = type(gradient)
            self._left = left.new_zeros(len(self._weights), 0, *left.shape[2:])
            self._right = right.new_zeros(len(self._weights), 0, *right.shape[2:])
        if stop > self._right.shape[1]:
            self._make_room(max(stop, round(steps * right.shape[1])))
        self._left[active, start:stop] = left
        self._right[active, start:stop] = right
        weights = self._weights[active]
        velocity = self._velocity[active]
        fresh = torch.zeros_like(weights)
        fresh[:, 1 + start : 1 + stop] = 1
        self._sgd.step(weights, velocity, fresh)
        self._weights[active] = weights
        self._velocity[active] = velocity
        self._filling = max(self._filling, stop)

    def end_turn(self) -> None:
        """Start new slots, once every client has taken this turn's step."""
        self._used = self._filling

    def update(self) -> Gradients | None:
        """Return global minus local weights, or None if no step was taken."""
        if self.form is None:
            return None
        terms = self._terms(-self._weights, slice(None), self._used)
        terms = terms.merged() if isinstance(terms, EmbeddingRows) else terms
        if not self._sgd.decay:
            return terms
        # The server may have stepped the global weights by the time that this is read.
        return WeightDecayed(
            terms, self._fractions(1 - self._weights, slice(None)).flatten(), self._start.clone().contiguous()
        )

    def nbytes(self) -> int:
        """Return the memory held for all the clients."""
        return self._left.nbytes + self._right.nbytes

    def _fractions(self, coefficients: Tensor, active: ClientIndex) -> Tensor:
        return coefficients[active, :1, None].to(self._start)

    def _terms(self, coefficients: Tensor, active: ClientIndex, count: int) -> Outer | EmbeddingRows:
        left = self._left[active, :count]
        right = self._right[active, :count]
        scales = coefficients[active, 1 : 1 + count, None].to(right)
        return (
            EmbeddingRows(left, right * scales, len(self._start))
            if self.form is EmbeddingRows
            else Outer(left * scales, right)
        )

    def _built(self, coefficients: Tensor, active: ClientIndex = slice(None)) -> Tensor:
        shared = self._fractions(coefficients, active).view(-1, *[1] * self._start.ndim) * self._start.contiguous()
        return shared if self.form is None else shared.add_(self._terms(coefficients, active, self._filling).build())

    def _make_room(self, count: int) -> None:
        more = count - self._right.shape[1]
        self._left = _with_more_slots(self._left, more)
        self._right = _with_more_slots(self._right, more)
        self._weights = _with_more_slots(self._weights, more)
        self._velocity = _with_more_slots(self._velocity, more)


def _with_more_slots(values: Tensor, more: int) -> Tensor:
    """Return `values` with so many `more` zeros along dimension 1."""
    return F.pad(values, (*[0, 0] * (values.ndim - 2), 0, more))


@dataclass(slots=True)
class WeightDecayed:
    """An update made of terms, plus the fraction of the global weights that weight decay took from each client."""

    terms: Gradients
    fractions: Tensor  # (C,)
    weights: Tensor  # (P, Q)

    def measure(self) -> MeasuredNorms:
        terms = self.terms.measure()
        length = row_norms(self.weights.view(1, -1))
        shared = self.fractions.abs() * length
        squares = terms.norms.square() + 2 * self.fractions * self.terms.dot(self.weights) + shared.square()
        uncancelled = (terms.norms if terms.uncancelled is None else terms.uncancelled) + shared
        return MeasuredNorms(squares.clamp_min_(0).sqrt_(), uncancelled, (*terms.factors, length.expand_as(shared)))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        self.terms.add_to(total, scales)
        total.addcmul_(self.weights, (self.fractions * scales).sum(dtype=total.dtype))

    def dot(self, direction: Tensor) -> Tensor:
        return self.terms.dot(direction) + self.fractions * (self.weights * direction).sum()

    def build(self) -> Tensor:
        return self.terms.build().addcmul_(self.fractions.view(-1, 1, 1), self.weights)

    def select(self, examples: Tensor | slice) -> "WeightDecayed":
        return WeightDecayed(self.terms.select(examples), self.fractions[examples], self.weights)


class LocalWeights:
    """All the trained parameters of some clients, each in its cheaper form.

    Args:
        parameters: the global weights.
        rules: each parameter's SGD settings.
        clients: how many clients there are.
        room: the slots that a client's examples will take, at one term each.
        typical: the examples that a client is taken to see when a form is chosen.
    """

    def __init__(
        self, parameters: dict[str, Tensor], rules: dict[str, Sgd], clients: int, room: int, typical: float
    ) -> None:
        self._room = room
        self._typical = typical
        self.held: dict[str, Factors | Copies] = {
            name: Factors(parameter.detach(), rules[name], clients) for name, parameter in parameters.items()
        }

    def step(self, active: ClientIndex, name: str, gradient: Gradients, examples: int) -> None:
        """Apply the gradient of a minibatch of so many `examples`."""
        held = self.held[name]
        gradient = gradient.as_outer() if isinstance(gradient, Product) else gradient
        if isinstance(held, Factors):
            if held.suits(gradient, self._typical / examples):
                return held.step(active, gradient, self._room / examples)
            held = self.held[name] = held.copies()
        held.step(active, gradient)

    def end_turn(self) -> None:
        """Note that every client has taken this turn's step."""
        for held in self.held.values():
            if isinstance(held, Factors):
                held.end_turn()

    def updates(self) -> dict[str, Gradients]:
        """Global minus local weights. No step may follow."""
        return {name: update for name, held in self.held.items() if (update := held.update()) is not None}

    def nbytes(self) -> int:
        """Return the memory held for all the clients."""
        return sum(held.nbytes() for held in self.held.values())
