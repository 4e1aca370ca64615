"""Using a release of a classifier or a regression on text or images: predicting, and opening test data for it."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from hushgrad.errors import UtilityWarning
from hushgrad.pretrained.classifier import EncoderPreprocessor
from hushgrad.pretrained.classifier_model import Classifier, head_inputs
from hushgrad.pretrained.encoder import PretrainedEncoder, embed_all, records_in
from hushgrad.tables import image_folder
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.input_checks import CheckedEncoder
from hushgrad.tables.predictor import as_table, check_columns
from hushgrad.tables.reading import TableSource, read_table
from hushgrad.tables.schema import read_schema
from hushgrad.tables.source import open_table
from hushgrad.tables.table import OpenTable
from hushgrad.tasks.predictors import Scored, outputs_of
from hushgrad.tasks.release_files import StoredRelease
from hushgrad.tasks.splits import stored_split
from hushgrad.tasks.table_format import IMAGE_SUFFIXES, TableFormat
from hushgrad.tasks.table_predictions import interpret, warn_if_unreliable
from hushgrad.tasks.task import Task

_BATCH_ROWS = 4096


class EncoderPredictor:
    """The `Predictor` of a release that was trained on text or images. `tasks.release` names it.

    The base model is fetched if this machine lacks it, and is checked against the hash in the release.

    Attributes:
        model: The released `Classifier`.
        columns: The column of texts or images, and then the others that a table must have.
    """

    def __init__(self, stored: StoredRelease) -> None:
        self._described = stored.described
        self.encoder = PretrainedEncoder.from_release(stored)
        with stored.blaming_description():
            self.schema = read_schema(stored.described)
        self.model = stored.rebuild(lambda: Classifier(self.encoder, self.schema))
        assert isinstance(self.model, Classifier)
        self._whitening = self.model.whitening
        self._trained_network = self.model.hugging_face_part
        self._frozen_network = self.encoder.load() if self._trained_network is None else None
        self._others = tuple(column.name for column in self.schema.columns)
        self.columns: tuple[str, ...] | None = (self.encoder.column, *self._others)
        # A fault in the description shows now, and not halfway through a file.
        with stored.blaming_description():
            self._scored(torch.zeros(1, self.encoder.output.width), torch.zeros(1, len(self._others)), {})

    @property
    def network(self) -> nn.Module:
        """The encoder's network, on the device that `model` is on."""
        network = self._frozen_network if self._trained_network is None else self._trained_network
        assert network is not None
        return network.to(self._whitening.mean.device)

    def score(self, data: Any, format: TableFormat | None, keep: Sequence[str]) -> Iterator[Scored]:
        """Yield predictions for `data` in at least one batch, with the columns `keep`, and then any warnings."""
        names = [self.encoder.column, *self._others]
        table = self._open(data, names, format or TableFormat(), keep)
        check_columns(table, names)
        checked = CheckedEncoder(Encoder(self.schema.columns)) if self._others else None
        notes = []
        is_empty = True
        for row_numbers, frame in table.blocks([*names, *keep]):
            is_empty = False
            content = self.encoder.reader(table.folder)
            table.hand_over((row_numbers, frame), content)
            notes += content.notes()
            codes = torch.zeros(len(frame), 0)
            if checked is not None:
                codes = torch.as_tensor(checked.encode(table.parse((row_numbers, frame), self._others), row_numbers))
            for start in range(0, len(frame), _BATCH_ROWS):
                rows = range(len(frame))[start : start + _BATCH_ROWS]
                embeddings = embed_all(self.network, records_in(content, rows), len(rows), self.encoder.output)
                kept = {name: frame.get_column(name)[start : rows.stop] for name in keep}
                yield self._scored(embeddings, codes[start : rows.stop], kept)
        if is_empty:
            nothing = torch.zeros(0, self.encoder.output.width)
            yield self._scored(nothing, torch.zeros(0, len(self._others)), {name: [] for name in keep})
        if checked is not None:
            checked.warn(table.name)
        if notes:
            warnings.warn(f"In part of {table.name}: {notes[-1]}", UtilityWarning, stacklevel=2)
        warn_if_unreliable(self._described)

    def inputs(self, embeddings: Tensor, codes: Tensor) -> Tensor:
        """Return what `model` takes, for rows with these `embeddings` and these `codes` of their other columns."""
        return head_inputs(self._whitening, embeddings, codes)

    def _scored(self, embeddings: Tensor, codes: Tensor, kept: dict[str, Any]) -> Scored:
        found = interpret(self._described, outputs_of(self.model, self.inputs(embeddings, codes)))
        predictions = found.values if found.decisions is None else found.decisions
        assert predictions is not None
        return Scored(predictions, found.probabilities, kept)

    def _open(self, data: Any, names: list[str], format: TableFormat, keep: Sequence[str]) -> OpenTable:
        """Open `data` as a table. It may also be a list of texts or paths, an image file, or a folder of images."""
        if self.encoder.kind == "image" and isinstance(data, str | os.PathLike):
            if os.path.isdir(data):
                return image_folder.read_image_folder(Path(data), format, self.encoder.column)
            if str(data).lower().endswith(IMAGE_SUFFIXES):
                data = [data]
        if isinstance(data, list | tuple | np.ndarray | pl.Series) or hasattr(data, "to_frame"):
            values = list(data)
            if not values or any(isinstance(value, str | os.PathLike) for value in values):
                cells = [str(value) if isinstance(value, str | os.PathLike) else None for value in values]
                data = pl.DataFrame({self.encoder.column: cells}, schema={self.encoder.column: pl.String})
        return read_table(as_table(data, names, format), format, expected=[*names, *keep])


def open_as_released(stored: StoredRelease, source: TableSource, **options: Any) -> Task:
    """Return a task with the release's model, and with the rows of `source` as that model takes them.

    If `options`, which are those of `open_table`, hold units out, only those are encoded, as the task's `test`.
    """
    predictor = EncoderPredictor(stored)
    encoder = predictor.encoder
    split = stored_split(options["split_from"]) if options.get("split_from") else None
    options |= {"model": encoder, encoder.kind: encoder.column, "holdout": split["chance"] if split else 0}
    task = open_table(source, schema=stored.described, **options)
    preprocessor = task.preprocessing
    assert isinstance(preprocessor, EncoderPreprocessor)
    task = replace(task, model=lambda: predictor.model, preprocessing=None, description=stored.described)
    side = preprocessor.test if split else preprocessor.train
    if side is None:
        return task
    predictor.model.to(task.device)
    codes, labels = side.encoded(predictor.schema)
    inputs = predictor.inputs(side.embedded(encoder, predictor.network, "Embedding"), codes)
    return replace(task, test=(inputs, labels)) if split else replace(task, data=(inputs, labels))
