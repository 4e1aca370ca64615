"""A released language model: loading it onto its base, and completing prompts with it."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch

from hushgrad import checks
from hushgrad.errors import DataError, SettingError
from hushgrad.pretrained import language_model
from hushgrad.pretrained.base import BaseModel
from hushgrad.pretrained.chat import ASSISTANT, BadRecord, parse_chat, render
from hushgrad.pretrained.language_data import text_of
from hushgrad.tables.reading import read_table
from hushgrad.tasks.release_files import StoredRelease
from hushgrad.tasks.scored import Scored
from hushgrad.tasks.table_format import TableFormat

DEFAULT_NEW_TOKENS = 128

_PROMPTS_AT_ONCE = 16
_JSON_CHAT = re.compile(r"\s*\[\s*\{")


class LanguagePredictor:
    """The `Predictor` of a language model. `tasks.release.PREDICTORS` names it.

    It takes the likeliest token each time, unless `model.generation_config` is changed to say otherwise.

    Attributes:
        model: The released model, on its base.
        column: The name of the column that it was trained on.
        columns: The one column that a table of prompts must have.
        base: The pretrained model that it was trained from.
        is_chat: Whether it was trained on chats.
        adaptation: Which of its weights were trained.
        max_length: The most tokens that it was given of a record, and is given of a prompt.
    """

    def __init__(self, stored: StoredRelease) -> None:
        with stored.blaming_description():
            encoding = stored.described["encoding"]
            self.column = str(encoding["column"])
            self.is_chat = checks.choice("form", encoding["form"], ("text", "chat")) == "chat"
            self.max_length = checks.count("max_length", encoding["max_length"])
            self.adaptation = checks.choice(
                "adapt", stored.described["architecture"]["adapt"], language_model.ADAPTATIONS
            )
            named = {key: stored.described["base_model"][key] for key in ("name", "revision", "sha256")}
        self.columns: tuple[str, ...] | None = (self.column,)
        if self.adaptation == "full":
            self.base = BaseModel.from_full_release(named, stored.folder)
        else:
            self.base = BaseModel.from_description(named)
        with torch.random.fork_rng(devices=[]):
            self.model = language_model.ModelFactory(self.base, self.adaptation)()
        stored.fill(self.model)
        self._tokenizer = self.base.tokenizer()
        self._context = language_model.context_length(self.model.config)
        generation = self.model.generation_config
        generation.max_new_tokens = int(min(DEFAULT_NEW_TOKENS, self._context / 2))
        generation.do_sample = False
        # Training ended each text with the tokenizer's own token, which the base's settings may not list.
        stops = [*np.atleast_1d(generation.eos_token_id).tolist(), self._tokenizer.eos_token_id]
        generation.eos_token_id = [token for token in dict.fromkeys(stops) if token is not None]
        generation.pad_token_id = next(iter(generation.eos_token_id), 0)

    def score(self, data: Any, format: TableFormat | None, keep: Sequence[str]) -> Iterator[Scored]:
        """Yield the completion of each prompt, some at a time. `data` is a table, or a list of texts or of chats."""
        room = self._context - self.model.generation_config.max_new_tokens
        if room < 1:
            raise SettingError(f"The model reads {self._context:,} tokens, prompt and all. Ask for fewer new tokens.")
        is_empty = True
        for places, cells, kept in self._blocks(data, format, keep):
            prompts = [
                self._prompt(cell, place)[-int(min(room, self.max_length)) :]
                for place, cell in zip(places, cells, strict=True)
            ]
            for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
                part = slice(start, start + _PROMPTS_AT_ONCE)
                is_empty = False
                yield Scored(self._completions(prompts[part]), None, {name: kept[name][part] for name in keep})
        if is_empty:
            yield Scored(np.zeros(0, object), None, {name: [] for name in keep})

    def _blocks(
        self, data: Any, format: TableFormat | None, keep: Sequence[str]
    ) -> Iterator[tuple[list[str], list[object], dict[str, Any]]]:
        """Yield blocks of prompts: where each stands, for a message; their cells; and the columns `keep`."""
        if isinstance(data, list | tuple):
            rows = [row if isinstance(row, dict) else {self.column: row} for row in data]
            for name in (self.column, *keep):
                if not all(name in row for row in rows):
                    raise DataError(f"Every row of data needs {name!r}. Give a list of texts, of chats or of rows.")
            places = [f"Prompt {number}" for number in range(1, len(rows) + 1)]
            yield places, [row[self.column] for row in rows], {name: [row[name] for row in rows] for name in keep}
            return
        if isinstance(data, str) and not os.path.exists(data):
            raise DataError(f"There is no file {data!r:.200}. In Python, give prompts as a list.")
        table = read_table(data, format, expected=[self.column, *keep])
        for numbers, frame in table.blocks([self.column, *keep]):
            places = [f"In row {number} of {table.name}, column {self.column!r}" for number in numbers]
            kept: dict[str, pl.Series] = {name: frame.get_column(name) for name in keep}
            yield places, frame.get_column(self.column).to_list(), kept

    def _prompt(self, cell: object, place: str) -> list[int]:
        """Return the tokens to go on from. A text is a user's message, and a chat's last answer is given anew."""
        try:
            if not self.is_chat:
                ids = self._tokenizer(text_of(cell), verbose=False)["input_ids"]
                return ids[:-1] if len(ids) > 1 and ids[-1] == self._tokenizer.eos_token_id else ids
            is_message = isinstance(cell, str) and not _JSON_CHAT.match(cell)
            chat = [{"role": "user", "content": text_of(cell)}] if is_message else parse_chat(cell)
            if chat[-1]["role"] == ASSISTANT and len(chat) > 1:
                chat.pop()
            text = render(self._tokenizer, chat, as_prompt=True)
        except BadRecord as error:
            raise DataError(f"{place} {error}") from None
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @torch.no_grad()
    def _completions(self, prompts: list[list[int]]) -> np.ndarray:
        generation = self.model.generation_config
        width = max(map(len, prompts))
        ids = torch.tensor([[generation.pad_token_id] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
        device = self.model.device
        written = self.model.generate(input_ids=ids.to(device), attention_mask=mask.long().to(device))
        return np.array(self._tokenizer.batch_decode(written[:, width:], skip_special_tokens=True), object)
