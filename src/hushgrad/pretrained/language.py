"""Opening a column of texts or chats as the task of fine-tuning a causal language model.

The tokenizer, the chat template and the length limit come from the base model and the settings. So nothing is learned
from the records before training, and whatever can be refused is refused here, before any budget is spent.
"""

import warnings
from contextlib import closing
from typing import NamedTuple

import numpy as np
import polars as pl

from hushgrad import checks
from hushgrad.aliases import FilePath, JsonObject
from hushgrad.errors import DataError, ModelError, SettingError, UtilityWarning
from hushgrad.pretrained import language_model
from hushgrad.pretrained.base import BaseModel
from hushgrad.pretrained.language_data import TokenFile, Tokenisation, TokenRecords
from hushgrad.pretrained.lora_balance import AdapterBalance
from hushgrad.tables.cells import Cells
from hushgrad.tables.holdout import hold_out, overlap_notes
from hushgrad.tables.reading import TableSource, read_table
from hushgrad.tables.table import OpenTable, Rows
from hushgrad.tasks.adam import adam
from hushgrad.tasks.column_names import is_personal
from hushgrad.tasks.perplexity import LANGUAGE_ENCODING
from hushgrad.tasks.sources import EACH_ROW
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.task import Task, default_device
from hushgrad.training import Provenance

DEFAULT_MAX_LENGTH = 1024
DEFAULT_CAP = 8
"""The most records of one unit that a step uses, so that no one person decides how long it takes."""

_MIN_LENGTH = 4
# The name, among the columns that were read, of the records' hashes. No column of a table has an empty name.
_HASHES = ""


class _Read(NamedTuple):
    """A table that has been read: its rows' ids and other columns, its records, and how many of those were cut."""

    rows: Rows
    records: TokenRecords
    cut: int


def open_language(
    source: TableSource,
    *,
    unit: str,
    text: str | None = None,
    chat: str | None = None,
    test: "TableSource | None" = None,
    group: str | None = None,
    partition: str | None = None,
    model: str | BaseModel | None = None,
    adapt: str | None = None,
    max_length: int | None = None,
    holdout: float | None = None,
    split_from: FilePath | None = None,
    format: TableFormat | None = None,
    insecure_seed: int | None = None,
) -> Task:
    """Return the task of continuing the column `text`, or of giving the assistant's turns in the column `chat`.

    `hg.open_table` calls this, and describes the arguments.
    """
    is_chat = chat is not None
    column = chat if is_chat else text
    assert column is not None
    if adapt == "head":
        raise SettingError("A language model has no new head to train. Give --adapt lora, the default, or full.")
    adapt = checks.choice("adapt", adapt or "lora", language_model.ADAPTATIONS)
    names = list(dict.fromkeys(name for name in (group, partition) if name is not None))
    unit_column = None if unit == EACH_ROW else unit
    table = read_table(source, format, expected=[column, *names, *([unit] if unit_column else [])])
    if table.find(column) in [table.find(name) for name in (unit_column, *names) if name is not None]:
        raise SettingError(f"The column {column!r} is what the model learns, so it cannot also name units or groups.")
    # Other columns are not read, so only their names can show that a row is not a person.
    personal = [name for name in table.columns if is_personal(name) and name != table.find(column)]
    if unit_column is None and personal:
        warnings.warn(
            f"Each row is protected alone, but the table has the column {personal[0]!r:.40}. If several rows are one "
            "person's, the guarantee does not hold for that person. Name the column of people's ids with --unit.",
            UtilityWarning,
            stacklevel=3,
        )

    default = language_model.DEFAULT_CHAT_MODEL if is_chat else language_model.DEFAULT_TEXT_MODEL
    base = model if isinstance(model, BaseModel) else BaseModel.find(model or default)
    tokenisation = _tokenisation(base, is_chat, max_length)
    read = _read(table, column, names, unit_column, tokenisation)
    if test is None:
        train, held, internal = hold_out(read.rows, unit_column, table.format.ids, holdout, split_from, insecure_seed)
        test_records = None if held is None else read.records.subset(held.positions)
    else:
        other = read_table(test, format, expected=[column])
        other_unit = other.get(unit) if unit_column else None
        held, test_records, _ = _read(other, column, [group] if group else [], other_unit, tokenisation)
        train = read.rows
        internal = {"notes": overlap_notes(train, held, unit_column)}
    if read.cut:
        note = (
            f"{read.cut:,} of {len(read.records):,} records were cut to {tokenisation.max_length:,} tokens. To learn "
            "all of them, raise --max-length, or divide each into several rows of the same unit."
        )
        internal["notes"] = [*internal.get("notes", ()), note]

    balance = None
    if adapt == "lora":
        balance = AdapterBalance.of(base, tokenisation.tokenizer, language_model.context_length(base.config()))
    return Task(
        model=language_model.ModelFactory(base, adapt, balance),
        optimizer=adam,
        data=read.records.subset(train.positions),
        loss=language_model.next_token_loss,
        test=test_records,
        metric=language_model.BOUNDED_LOSS,
        measure="loss",
        units=train.units(unit_column, DEFAULT_CAP),
        test_units=None if held is None else held.units(unit_column),
        groups=train.groups(group, ()),
        test_groups=None if held is None else held.groups(group, ()),
        partition_values=train.groups(partition, ()),
        recipe=language_model.recipe_for(base, balance),
        provenance=Provenance(
            initial_weights=base.initial_weights,
            threshold_choice="fixed before training: the built-in default",
            public=(f"the name of the column {column!r}", "the base model's tokenizer, and the limit on length"),
            not_covered=("the built-in defaults, which were tuned on public text without charge",),
        ),
        description=_description(base, adapt, column, tokenisation),
        internal=internal,
        device=default_device(),
        processors=(tokenisation.tokenizer,),
    )


def _tokenisation(base: BaseModel, is_chat: bool, max_length: int | None) -> Tokenisation:
    """Return how `base` reads a record, or refuse a model that cannot do the job."""
    config = base.config()
    language_model.check_causal(base, config)
    context = language_model.context_length(config)
    if max_length is None:
        max_length = int(min(DEFAULT_MAX_LENGTH, context))
    if checks.count("max_length", max_length, least=_MIN_LENGTH) > context:
        raise SettingError(f"max_length is {max_length:,}, but {base.name!r} reads at most {context:,} tokens.")
    tokenizer = base.tokenizer()
    if len(tokenizer) > config.get_text_config().vocab_size:
        raise ModelError(f"The tokenizer of {base.name!r} has more tokens than its model. Give one whose parts match.")
    if is_chat and not (tokenizer.chat_template and tokenizer.is_fast):
        raise ModelError(
            f"{base.name!r} has no chat template, or no tokenizer.json. Choose a model that was tuned on instructions, "
            f"such as {language_model.DEFAULT_CHAT_MODEL}, or write each chat as one text and give --text."
        )
    return Tokenisation(tokenizer, is_chat, int(max_length))


def _read(table: OpenTable, column: str, names: list[str], unit: str | None, tokenisation: Tokenisation) -> _Read:
    with closing(TokenFile(column, tokenisation)) as file:
        cells, ids = table.read_with_ids(names, unit, content=file)
        if not file.count:
            raise DataError(f"There are no rows in {table.name}.")
        records = file.records()
    # A hold-out by rows' positions notices by this first column that the table has changed. A float holds 53 bits.
    hashes = Cells.of(pl.Series((records.row_hashes >> 11).astype(np.float64)))
    return _Read(Rows.of(table, {_HASHES: hashes, **cells}, ids, unit), records, file.cut)


def _description(base: BaseModel, adapt: str, column: str, tokenisation: Tokenisation) -> JsonObject:
    """Return what `model.json` says of a language model. All of it is public."""
    form = "chat" if tokenisation.is_chat else "text"
    return {
        "architecture": {"name": "language model", "adapt": adapt},
        "base_model": base.describe(),
        "encoding": {"kind": LANGUAGE_ENCODING, "form": form, "column": column, "max_length": tokenisation.max_length},
        "predicts": "the assistant's next turn in a chat" if tokenisation.is_chat else "how a text goes on",
        "inputs": f"the {form} in the column {column!r}",
    }
