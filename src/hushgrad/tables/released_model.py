"""A released table model in NumPy, which scoring, explaining and exporting share. Nothing here imports torch.

Every architecture has one form here. One matrix takes the features to a few sums, in which the columns simply add up.
A head takes those sums to the scores: the first sums are scores already, and the rest go through the products or the
hidden layers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from hushgrad import checks
from hushgrad.aliases import JsonValue
from hushgrad.errors import DataError
from hushgrad.tables import architectures
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.schema import Target, read_schema
from hushgrad.tasks.table_predictions import MAX_LOG_RATIO, Calibration, Predictions, interpret, is_of_table


class Layer(NamedTuple):
    """The map `inputs @ weight + bias`."""

    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return the layer's outputs, along the last dimension."""
        return inputs @ self.weight + self.bias


@dataclass(frozen=True, eq=False, kw_only=True)
class ReleasedModel:
    """A table model's encoding, weights and calibration, in float64.

    Attributes:
        description: What `model.json` says.
        name: The architecture's name.
        first: From the features to the sums.
        readout: For "interactions", each product's weight in each score, of shape (products, scores).
        hidden: For "mlp", the layers after the first. Each is applied to rectified inputs.
        gates: What each column's features are multiplied by, which `first` includes.
    """

    description: Mapping[str, JsonValue]
    name: str
    encoder: Encoder
    target: Target
    calibration: Calibration
    first: Layer
    gates: np.ndarray
    readout: np.ndarray | None = None
    hidden: tuple[Layer, ...] = ()

    @classmethod
    def of(cls, description: Mapping[str, JsonValue], weights: Mapping[str, np.ndarray]) -> Self:
        """Return the model of a `model.json` and its weights, or raise an error if they do not fit each other."""
        schema = read_schema(description)
        if not schema.complete or schema.target is None or schema.model is None:
            raise DataError("model.json does not describe a whole model. Get the original release.")
        name = checks.choice("model", schema.model, architectures.MODELS)
        encoder = Encoder(schema.columns)
        outputs = len(schema.target.classes) or 1
        stored = _Weights(weights)
        gates = np.ones(len(encoder.inputs))
        readout = None
        hidden: tuple[Layer, ...] = ()
        if not is_of_table(description):
            first, hidden = _layers_of_version_0_3(name, stored, encoder.width, outputs)
        elif name == "mlp":
            first = stored.first(encoder.width, outputs + architectures.HIDDEN_UNITS)
            hidden = (Layer(stored.take("second.weight", outputs, architectures.HIDDEN_UNITS).T, np.zeros(outputs)),)
        else:
            first = stored.first(encoder.width, outputs)
        if name == "interactions":
            gates = architectures.GATE_SCALE * stored.take("gates", len(encoder.inputs))
            factors = stored.take("factors.weight", 2 * architectures.RANK, encoder.width).T
            weight = np.hstack([first.weight, factors]) * gates[encoder.column_of_feature, None]
            first = Layer(weight, np.append(first.bias, np.zeros(2 * architectures.RANK)))
            readout = architectures.fixed_readout(outputs)
            if readout is None:
                readout = stored.take("second.weight", outputs, architectures.RANK).T
            readout = readout * architectures.product_gain(len(encoder.inputs))
        stored.check_all_taken()
        return cls(
            description=description,
            name=name,
            encoder=encoder,
            target=schema.target,
            calibration=Calibration(**description.get("calibration", {})),
            first=first,
            gates=gates,
            readout=readout,
            hidden=hidden,
        )

    @property
    def outputs(self) -> int:
        """How many scores a row has."""
        return len(self.target.classes) or 1

    def sums(self, codes: np.ndarray) -> np.ndarray:
        """Return the first layer's sums for the encoder's `codes`."""
        return self.first(self.encoder.features(codes))

    def scores(self, sums: np.ndarray) -> np.ndarray:
        """Return the uncalibrated scores for `sums`, along the last dimension."""
        scores = sums[..., : self.outputs]
        rest = sums[..., self.outputs :]
        if self.readout is not None:
            left, right = np.split(rest, 2, axis=-1)
            return scores + (left * right) @ self.readout
        for layer in self.hidden:
            rest = layer(np.maximum(rest, 0))
        return scores + rest if self.hidden else scores

    def predict(self, codes: np.ndarray) -> Predictions:
        """Return the calibrated predictions for the encoder's `codes`."""
        outputs = self.scores(self.sums(codes))
        if self.target.link == "log":
            outputs = self.target.relative_mean * np.expm1(outputs.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO))
        return interpret(self.description, outputs)


class _Weights:
    """Stored weights, each of which must be taken once, with the shape that the description implies."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self._left = dict(weights)

    def take(self, name: str, *shape: int) -> np.ndarray:
        values = self._left.pop(name, None)
        if values is None or values.shape != shape:
            found = "is missing" if values is None else f"has shape {values.shape}"
            raise DataError(f"the weights are for another model: {name!r} {found}, where {shape} is needed")
        return values.astype(float)

    def layer(self, name: str, inputs: int, outputs: int) -> Layer:
        return Layer(self.take(f"{name}.weight", outputs, inputs).T, self.take(f"{name}.bias", outputs))

    def first(self, inputs: int, outputs: int) -> Layer:
        layer = self.layer("first", inputs, outputs)
        return Layer(layer.weight, architectures.BIAS_INPUT * layer.bias)

    def check_all_taken(self) -> None:
        if self._left:
            raise DataError(f"the weights are for another model, which has {next(iter(self._left))!r:.60}")


def _layers_of_version_0_3(name: str, stored: _Weights, width: int, outputs: int) -> tuple[Layer, tuple[Layer, ...]]:
    """Return the first layer and the others of an Adult release of version 0.3, which has a model for arrays."""
    if name == "linear":
        return stored.layer("1", width, outputs), ()
    weight, bias = stored.layer("1", width, 128)
    first = Layer(np.pad(weight, ((0, 0), (outputs, 0))), np.pad(bias, (outputs, 0)))
    return first, (stored.layer("3", 128, 64), stored.layer("5", 64, outputs))
