"""From a table with a column of texts or images to a task that predicts its target.

The target and any other columns are learned as a table's are. This adds the encoder's embeddings, whose mean and
strongest directions are learned by two more noised queries. Computing the embeddings asks nothing and costs no budget.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from hushgrad.aliases import JsonObject, JsonValue, StateDict, UserData
from hushgrad.errors import DataError, SettingError
from hushgrad.mechanism.queries import Queries
from hushgrad.pretrained.classifier_model import RECIPES, Classifier, Whitening, encoder_scale, head_inputs, sgd
from hushgrad.pretrained.encoder import PretrainedEncoder, embed_all, records_in
from hushgrad.tables import models
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.preprocessor import TablePreprocessor
from hushgrad.tables.schema import Schema, Target, read_schema
from hushgrad.tables.table import Content, Rows
from hushgrad.tasks.calibration.calibrator import Calibrator
from hushgrad.tasks.task import Task, default_device
from hushgrad.training.progress import with_progress

MAX_EMBEDDING_VALUES = 2**30

_WHITENING_SHARE = 0.03
# On random labels, a head on whitened embeddings fits at most about this many features per root of the units.
_FEATURES_PER_ROOT = 4
# Progress counts these and not rows, whose number may be private.
_PARTS = 100

_Example = tuple[tuple[Tensor, Tensor], Tensor]


@dataclass(eq=False)
class ContentRows:
    """The training or the test rows of a table, with the column of texts or images that they were read with."""

    rows: Rows
    content: Content
    embeddings: Tensor | None = None

    @property
    def positions(self) -> Sequence[int]:
        """Each row's index in `content`."""
        return range(len(self.rows)) if self.rows.positions is None else self.rows.positions.tolist()

    def embedded(self, encoder: PretrainedEncoder, network: nn.Module, what: str) -> Tensor:
        """Return each row's embedding by `network`, showing progress under the heading `what`."""
        parts = np.array_split(self.positions, _PARTS)
        shown = with_progress(iter(parts), done=0, total=_PARTS, what=what)
        records = chain.from_iterable(records_in(self.content, part.tolist()) for part in shown)
        return embed_all(network, records, len(self.rows), encoder.output)

    def encoded(self, schema: Schema) -> tuple[Tensor, Tensor]:
        """Return the codes of the other columns, of which there may be none, and the labels."""
        assert schema.target is not None
        labels = torch.from_numpy(schema.target.labels(self.rows.cells[schema.target.name]))
        if not schema.columns:
            return torch.zeros(len(labels), 0), labels
        return torch.as_tensor(Encoder(schema.columns).encode(self.rows.cells)), labels


class FineTuningData(Dataset[_Example]):
    """The examples of a classifier whose encoder is trained: `((record, codes), label)`, read when they are drawn."""

    def __init__(self, source: ContentRows, codes: Tensor, labels: Tensor) -> None:
        self.content = source.content
        self.positions = source.positions
        self.codes = codes
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> _Example:
        (record,) = self.content.read([self.positions[index]])
        return (record, self.codes[index]), self.labels[index]


class EncoderPreprocessor:
    """The `Preprocessor` of a table that has a column of texts or images.

    Args:
        encoder: The pretrained encoder.
        table: The preprocessor of the target and the other columns.
        content: The column in the table that the training rows are from.
        test_content: The same for the test rows.
    """

    def __init__(
        self, encoder: PretrainedEncoder, table: TablePreprocessor, content: Content, test_content: Content
    ) -> None:
        self.encoder = encoder
        self.table = table
        self.train = ContentRows(table.train, content)
        self.test = None if table.test is None else ContentRows(table.test, test_content)
        max_rows = MAX_EMBEDDING_VALUES // encoder.output.width
        if len(table.train) + len(table.test or ()) > max_rows:
            raise DataError(
                f"Every row's embedding is kept in memory, so {encoder.base.name!r} takes at most {max_rows:,} rows, "
                "test rows included. Give fewer rows of each unit, or a narrower model."
            )

    @property
    def thresholds(self) -> bool:
        """Whether it needs histograms with a count threshold, which take a part of delta."""
        return self.table.thresholds

    @property
    def unknown(self) -> tuple[str, ...]:
        """The names of the other columns that are to be learned."""
        return self.table.unknown

    def describe(self) -> JsonObject:
        """Return what the user asked for, so that a resumed run can be compared with it. It reads no record."""
        return self.table.describe()

    def labels(self) -> np.ndarray | None:
        """Return each training row's raw label, for a partition by label."""
        return self.table.labels()

    def opened(self, unit: str | None, group: str | None, internal: JsonObject) -> Task:
        """Return the task, with this as its preprocessing."""
        encoder = self.encoder
        notes = [*internal.get("notes", ()), *self.train.content.notes()]
        raw = self.table.raw_task(unit, group, {**internal, "notes": notes})
        declared = replace(self.table.schema, target=self.table.target)
        placeholder = replace(declared, target=Target(name="", classes=("0", "1")))
        return replace(
            raw,
            model=partial(Classifier, encoder, placeholder),
            optimizer=partial(sgd, encoder_scale(encoder, Whitening(encoder.output.width))),
            recipe=RECIPES[encoder.adapt],
            provenance=replace(
                raw.provenance,
                initial_weights=encoder.base.initial_weights,
                public=(*raw.provenance.public, f"how the pretrained model reads each {encoder.kind}"),
            ),
            # A run that takes over a learned schema is checked against this.
            description={**encoder.describe(), **({"encoding": declared.to_dict()} if declared.learned else {})},
            preprocessing=self,
            finishing=EncoderCalibrator(has_units=unit is not None, encoder=encoder),
            processors=() if encoder.adapt == "head" else (encoder.processor,),
            device=default_device(),
        )

    def warm_up(self, device: str | None) -> None:
        """Compute the frozen encoder's embeddings, unless that is done. This may take long, and asks no query."""
        sides = {"Embedding": self.train}
        if self.test is not None and self.encoder.adapt == "head":
            sides["Embedding the test rows"] = self.test
        waiting = {what: side for what, side in sides.items() if side.embeddings is None}
        if not waiting:
            return
        network = self.encoder.load().to(device or default_device())
        for what, side in waiting.items():
            side.embeddings = side.embedded(self.encoder, network, what)

    def share(self, size: int, deviation: float) -> float:
        """Return the fraction of the budget to reserve, for `size` units and a count's noise `deviation`."""
        return _WHITENING_SHARE + (self.table.share(size, deviation) if self.table.thresholds else 0.0)

    def learn(self, queries: Queries) -> StateDict:
        """Spend the reserve, and return the whitening's tensors, and the complete schema as `model.json` holds it."""
        whitening = Whitening(self.encoder.output.width)
        whitening.learn(self._embeddings(self.train), queries, min(_WHITENING_SHARE, queries.left))
        if self.table.thresholds:
            schema = self.table.learn_schema(queries)
        else:
            schema = replace(self.table.schema, target=self.table.target, closed=True)
        return {"encoding": schema.to_dict(), "whitening": dict(whitening.state_dict())}

    def recall(self, description: Mapping[str, JsonValue], weights: Mapping[str, Tensor]) -> StateDict:
        """Return what `learn` would, from an earlier release, at no cost."""
        self._check_same_encoder(description)
        blank = Whitening(self.encoder.output.width).state_dict()
        whitening = {name: weights[f"whitening.{name}"] for name in blank}
        return {"encoding": self.table.recall(description, weights)["encoding"], "whitening": whitening}

    def apply(self, task: Task, learned: StateDict) -> Task:
        """Return `task` with the data, model and loss that follow from what was `learned`."""
        schema = read_schema(learned["encoding"])
        target = schema.target
        assert target is not None
        whitening = Whitening(self.encoder.output.width)
        whitening.load_state_dict(learned["whitening"])

        def data_of(side: ContentRows, codes: Tensor, labels: Tensor) -> UserData:
            if self.encoder.adapt == "head":
                return head_inputs(whitening, self._embeddings(side), codes), labels
            return FineTuningData(side, codes, labels)

        train = self.train.encoded(schema)
        test = None if self.test is None else self.test.encoded(schema)
        notes = self.table.notes(schema, train, test)
        return replace(
            task,
            model=partial(_whitened_classifier, self.encoder, schema, whitening),
            optimizer=partial(sgd, encoder_scale(self.encoder, whitening)),
            data=data_of(self.train, *train),
            test=None if self.test is None or test is None else data_of(self.test, *test),
            loss=models.loss_for(target),
            **models.metrics_for(target),
            description=_description(self.encoder, schema),
            internal={**task.internal, "notes": [*task.internal.get("notes", ()), *notes]},
        )

    def _embeddings(self, side: ContentRows) -> Tensor:
        self.warm_up(None)
        assert side.embeddings is not None
        return side.embeddings

    def _check_same_encoder(self, description: Mapping[str, JsonValue]) -> None:
        if "content" not in description:
            raise SettingError(f"init_from names a release that was not trained on a column of {self.encoder.kind}s.")
        content = description["content"]
        base = description["base_model"]
        ours = self.encoder.describe()["content"]
        if base["sha256"] != self.encoder.base.sha256 or any(content[key] != ours[key] for key in ("kind", "adapt")):
            model = base["name"] if base["revision"] is None else f"{base['name']}@{base['revision']}"
            raise SettingError(
                f"init_from names a release that was trained with --{content['kind']}, --model {model!r} and --adapt "
                f"{content['adapt']}. Give the same here."
            )


@dataclass(frozen=True)
class EncoderCalibrator(Calibrator):
    """The finishing query of a `Classifier`: a table's calibration, on the trained encoder's embeddings."""

    encoder: PretrainedEncoder

    def _features(self, architecture: Mapping[str, JsonValue], size: int) -> float:
        """A wide embedding's weak directions fit little, so they count for less than their number."""
        return min(super()._features(architecture, size), _FEATURES_PER_ROOT * math.sqrt(size))

    def _is_restrained(self, architecture: Mapping[str, JsonValue]) -> bool:
        """A head is, on whitened embeddings. With a trained encoder it takes fewer steps, and fits less still."""
        return True

    def finish(self, queries: Queries, task: Task, model: nn.Module) -> JsonObject:
        """Return the entries of `model.json` that hold the calibration, and say whether the model beats a constant."""
        assert isinstance(model, Classifier)
        data = task.data
        if model.hugging_face_part is not None:
            records = records_in(data.content, data.positions)
            embeddings = embed_all(model.hugging_face_part, records, len(data), self.encoder.output)
            data = (head_inputs(model.whitening, embeddings, data.codes), data.labels)
        return super().finish(queries, replace(task, data=data), model)


def _whitened_classifier(encoder: PretrainedEncoder, schema: Schema, whitening: Whitening) -> Classifier:
    model = Classifier(encoder, schema, encoder_scale(encoder, whitening))
    model.whitening.load_state_dict(whitening.state_dict())
    return model


def _description(encoder: PretrainedEncoder, schema: Schema) -> JsonObject:
    """Return what `model.json` says of the model. The guarantee covers what was learned, and the rest is public."""
    assert schema.target is not None
    classes = schema.target.classes
    width = encoder.output.width + sum(column.width for column in schema.columns)
    return {
        "architecture": {"name": "linear", "shape": [width], "classes": len(classes) or None},
        **encoder.describe(),
        "encoding": schema.to_dict(),
        **({"class_names": list(classes)} if classes else {}),
        "predicts": f"the column {schema.target.name!r}",
        "inputs": f"the {encoder.kind} in the column {encoder.column!r}",
    }
