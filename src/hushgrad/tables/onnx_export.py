"""A table model as one ONNX graph, from raw columns to calibrated predictions.

The graph takes the same steps as `ReleasedModel.predict`, in float64: cells to codes, codes to features, features to
scores, and scores to predictions. It uses only standard operators. Each input has shape (rows,).
"""

import json
import re
import unicodedata
from collections.abc import Mapping
from itertools import count

import numpy as np

from hushgrad.accounting import Guarantee
from hushgrad.errors import ModelError, SettingError
from hushgrad.tables import parsing
from hushgrad.tables.cells import Cells
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.released_model import Layer, ReleasedModel
from hushgrad.tables.schema import InputColumn
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.table_predictions import MAX_LOG_RATIO
from hushgrad.version import __version__

try:
    import onnx
    from onnx import TensorProto, helper, numpy_helper
except ImportError as error:
    raise SettingError("Exporting needs onnx. In a clone of Hushgrad, run: pip install '.[onnx]'") from error

# The first with RegexFullMatch.
_OPSET = 20
_OUTPUTS = ("prediction", "probabilities")
_PLAIN = TableFormat(decimal_point=True)
# The patterns are RE2's. A number's digits are limited, so that none is too large to convert.
_SPACE = r"[\s\pZ]"
_NUMBER = r" *[+-]?([0-9]{1,99}(\.[0-9]{0,99})?|\.[0-9]{1,99})([eE][+-]?[0-9]{1,2})? *"
_ALIKE = {" ": f"{_SPACE}+", "'": r"['\x{2019}]", "-": r"[\-\x{2212}]"}

# The name of a value in the graph, or a constant.
Operand = str | float | np.ndarray


class _Graph:
    """Nodes and constants, gathered in order. `graph("Add", a, b)` adds a node and returns its output's name."""

    def __init__(self, input_names: tuple[str, ...]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        taken = set(input_names)
        self._names = (name for number in count() if (name := f"hushgrad/{number}") not in taken)

    def __call__(self, operator: str, *operands: Operand, output: str | None = None, **attributes: int | str) -> str:
        output = output or next(self._names)
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))  # type: ignore[arg-type]
        return output

    def _constant(self, values: float | np.ndarray) -> str:
        array = values if isinstance(values, np.ndarray) else np.array(values, float)
        self.constants.append(numpy_helper.from_array(array, next(self._names)))
        return self.constants[-1].name

    def double(self, values: str) -> str:
        """Return `values` as float64."""
        return self("Cast", values, to=TensorProto.DOUBLE)

    def columns(self, matrix: str, indices: np.ndarray) -> str:
        """Return the columns of `matrix` at `indices`."""
        return self("Gather", matrix, indices.astype(np.int64), axis=1)

    def layer(self, inputs: str, layer: Layer) -> str:
        """Return `layer` applied to `inputs`."""
        return self("Add", self("MatMul", inputs, layer.weight), layer.bias)


def input_type(column: InputColumn) -> str:
    """Return "string" for a column that has a category which is no number, and otherwise "double"."""
    return "string" if Cells.of(column.categories, _PLAIN).spellings else "double"


def onnx_model(model: ReleasedModel, classes: np.ndarray | None, guarantee: Guarantee) -> onnx.ModelProto:
    """Return `model` in ONNX, predicting the labels `classes` if it classifies, with `guarantee` in its metadata."""
    encoder = model.encoder
    for name in _OUTPUTS[: 1 if classes is None else 2]:
        if name in encoder.columns:
            raise ModelError(
                f"The model reads a column called {name!r}, which is the name of an exported model's output. "
                "Rename that column in model.json, in a copy of the release, and export the copy."
            )
    graph = _Graph(encoder.columns)
    codes = graph("Concat", *(_codes(graph, column) for column in encoder.inputs), axis=1)
    # The encoder keeps its codes in float32.
    codes = graph.double(graph("Cast", codes, to=TensorProto.FLOAT))
    scores = _scores(graph, model, _features(graph, encoder, codes))
    outputs = _value(graph, model, scores) if classes is None else _class(graph, model, scores, classes)
    kinds = {"string": TensorProto.STRING, "double": TensorProto.DOUBLE}
    inputs = [helper.make_tensor_value_info(each.name, kinds[input_type(each)], ["rows"]) for each in encoder.inputs]
    exported = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "hushgrad", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="hushgrad",
        producer_version=__version__,
        doc_string=str(guarantee),
    )
    metadata = {
        "hushgrad.format_version": "1",
        "hushgrad.guarantee": guarantee.to_json(),
        "hushgrad.model": json.dumps(model.description),
        **({} if classes is None else {"hushgrad.classes": json.dumps(classes.tolist())}),
    }
    helper.set_model_props(exported, metadata)
    return exported


def _codes(graph: _Graph, column: InputColumn) -> str:
    """Return what `column.codes` does for the column's input, of shape (rows, 1)."""
    cells = graph("Unsqueeze", column.name, np.array([1]))
    if input_type(column) == "double":
        return _number_codes(graph, column, cells)
    codes = _text_codes(graph, column, cells)
    if not column.steps and np.isnan(Cells.of(column.categories, _PLAIN).numbers).all():
        return codes
    is_number = graph("RegexFullMatch", cells, pattern=_NUMBER)
    numbers = graph.double(graph("Where", is_number, cells, np.array("0", object)))
    return graph("Where", is_number, _number_codes(graph, column, numbers), codes)


def _code_of(column: InputColumn, cell: float | str | None) -> float:
    return float(column.codes(Cells.of([cell], _PLAIN))[0])


def _number_codes(graph: _Graph, column: InputColumn, numbers: str) -> str:
    unknown = column.width + 1.0
    codes: Operand = unknown
    if column.thresholds:
        reached = graph("GreaterOrEqual", numbers, np.array(column.thresholds, float))
        codes = graph("MatMul", graph.double(reached), np.ones((column.steps, 1)))
    elif column.knots:
        knots = np.array(column.knots, float)
        ramps = graph("Div", graph("Sub", numbers, knots[:-1]), np.diff(knots))
        codes = graph("MatMul", graph("Clip", ramps, 0.0, 1.0), np.ones((column.steps, 1)))
    categories = Cells.of(column.categories, _PLAIN).numbers
    listed = np.union1d([*column.values, *categories[~np.isnan(categories)]], [-np.inf, np.inf])
    own_codes = column.codes(Cells.of(listed.tolist(), _PLAIN)).astype(float)
    own = graph("MatMul", graph.double(graph("Equal", numbers, listed)), own_codes[:, None])
    codes = graph("Where", graph("Greater", own, 0.0), own, codes)
    return graph("Where", graph("IsNaN", numbers), _code_of(column, None), codes)


def _text_codes(graph: _Graph, column: InputColumn, texts: str) -> str:
    """A text takes the label that has its letter case, or else the first that differs from it only in case."""
    unknown = column.width + 1.0
    words = Cells.of(column.categories, _PLAIN).spellings
    any_case = dict.fromkeys(parsing.MISSING, _code_of(column, None))
    for index, label in enumerate(column.categories):
        if label in words:
            code = any_case.setdefault(parsing.fold(label), column.steps + 1.0 + index)
            # Folding narrows full-width letters and splits a dotted capital I, and no pattern's flag undoes either.
            if not label.isascii():
                any_case[parsing.tidy(label)] = code
    spellings = sorted({*words, *parsing.MISSING_IN_PANDAS})
    found = column.codes(Cells.of(spellings, _PLAIN)).tolist()
    own_case = {
        parsing.tidy(text): code
        for text, code in zip(spellings, found, strict=True)
        if code != any_case.get(parsing.fold(text), unknown)
    }
    codes = _looked_up(graph, texts, any_case, "(?i)", unknown)
    return _looked_up(graph, texts, own_case, "", codes) if own_case else codes


def _looked_up(graph: _Graph, texts: str, codes: Mapping[str, float], flags: str, otherwise: Operand) -> str:
    """Return the code of each text that is a key of `codes`, whatever its spacing.

    ONNX cannot tidy a text, but it can match one. There is a pattern for each bit of the code, so a thousand
    categories take ten matches.
    """
    bits = []
    for bit in (2**power for power in range(int(max(codes.values())).bit_length())):
        if patterns := [_pattern(text) for text, code in sorted(codes.items()) if int(code) & bit]:
            pattern = f"{flags}{_SPACE}*(?:{'|'.join(patterns)}){_SPACE}*"
            bits.append(graph("Where", graph("RegexFullMatch", texts, pattern=pattern), float(bit), 0.0))
    found = graph("Sum", *bits)
    return graph("Where", graph("Greater", found, 0.0), found, otherwise)


def _pattern(text: str) -> str:
    """Return a pattern for `text`, with its accents stored in either way."""

    def escaped(match: re.Match[str]) -> str:
        return _ALIKE.get(match[0], rf"\x{{{ord(match[0]):x}}}")

    forms = dict.fromkeys(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
    rest = "(?s:.*)" if len(text) >= parsing.MAX_TEXT_LENGTH else ""
    return "|".join(re.sub("[^a-zA-Z0-9]", escaped, form) + rest for form in forms)


def _features(graph: _Graph, encoder: Encoder, codes: str) -> str:
    """Return what `encoder.features` does."""
    layout = encoder.layout
    if len(layout.valued):
        valued = graph.columns(codes, layout.valued)
        indices = graph("Add", graph("Cast", valued, to=TensorProto.INT64), layout.offsets.astype(np.int64))
        listed = graph("Gather", layout.positions, indices)
        codes = graph("Concat", codes, graph("Where", graph("Greater", valued, layout.steps), listed, valued), axis=1)
    start, last, scale, shift, otherwise = layout.constants
    own = graph.columns(codes, layout.source)
    risen = graph("Clip", graph("Sub", own, start), 0.0, 1.0)
    return graph("Where", graph("Greater", own, last), otherwise, graph("Add", graph("Mul", risen, scale), shift))


def _scores(graph: _Graph, model: ReleasedModel, features: str) -> str:
    """Return the calibrated scores. Under a log link each is the logarithm of the amount over the target's mean."""
    sums = graph.layer(features, model.first)
    own, others = np.split(np.arange(len(model.first.bias)), [model.outputs])
    scores = graph.columns(sums, own)
    if model.readout is not None:
        products = graph("Mul", *(graph.columns(sums, half) for half in np.split(others, 2)))
        scores = graph("Add", scores, graph("MatMul", products, model.readout))
    if model.hidden:
        hidden = graph.columns(sums, others)
        for layer in model.hidden:
            hidden = graph.layer(graph("Relu", hidden), layer)
        scores = graph("Add", scores, hidden)
    if model.target.link == "log":
        scores = graph("Clip", scores, -MAX_LOG_RATIO, MAX_LOG_RATIO)
    return graph("Add", graph("Mul", scores, model.calibration.scale), np.array(model.calibration.shift, float))


def _value(graph: _Graph, model: ReleasedModel, scores: str) -> list[onnx.ValueInfoProto]:
    target = model.target
    assert target.mean is not None
    assert target.deviation is not None
    score = graph.columns(scores, np.array(0))
    if target.link == "log":
        values = graph("Mul", graph("Exp", score), target.mean)
    else:
        values = graph("Add", graph("Mul", score, target.deviation), target.mean)
    graph("Clip", values, *target.range, output="prediction")
    return [helper.make_tensor_value_info("prediction", TensorProto.DOUBLE, ["rows"])]


def _class(graph: _Graph, model: ReleasedModel, scores: str, classes: np.ndarray) -> list[onnx.ValueInfoProto]:
    probabilities = graph("Softmax", scores, axis=1, output="probabilities")
    if len(classes) == 2:
        is_positive = graph("Greater", graph.columns(probabilities, np.array(1)), model.calibration.threshold)
        decisions = graph("Cast", is_positive, to=TensorProto.INT64)
    else:
        decisions = graph("ArgMax", probabilities, axis=1, keepdims=0)
    graph("Gather", classes, decisions, output="prediction")
    return [
        helper.make_tensor_value_info("prediction", helper.np_dtype_to_tensor_dtype(classes.dtype), ["rows"]),
        helper.make_tensor_value_info("probabilities", TensorProto.DOUBLE, ["rows", len(classes)]),
    ]
