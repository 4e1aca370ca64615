"""Writing a run: `release/` for what the guarantee covers, `internal/` for the rest."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from torch import nn

from hushgrad.accounting import Guarantee, Ledger, guarantee_file
from hushgrad.accounting.release_contents import sha256_of
from hushgrad.aliases import FilePath, JsonValue
from hushgrad.errors import DataError, SettingError
from hushgrad.files import replace_text, replacing, staged_run_folder
from hushgrad.report import Page
from hushgrad.report.sign_off import seal_release
from hushgrad.training.divergence import check_finite
from hushgrad.training.frozen_base import Base, FrozenBase, SplitWeights, check_shapes
from hushgrad.training.model_card import model_card
from hushgrad.training.weight_files import SPARE_FILE, StoredWeights, state_pieces, weight_files, weights_file_in

Documents = Mapping[str, Mapping[str, JsonValue]]

_RESERVED_NAMES = ("guarantee.json", "contents.json", "base.json")

INTERNAL_NOTICE = (
    "INTERNAL: computed from the private records without noise. The privacy guarantee does not cover this. "
    "Protect it as you do the records, and do not share it."
)


class Processor(Protocol):
    """A tokenizer, or anything else of Hugging Face's that prepares a model's inputs."""

    def save_pretrained(self, save_directory: str) -> object: ...


def serialised(model: nn.Module) -> bytes:
    """Return the bytes of the weights' file in a release of `model`."""
    return b"".join(weight_files(model, FrozenBase(model).split()).pieces())


def bound_to(guarantee: Guarantee, weights: Iterable[bytes]) -> Guarantee:
    """Return `guarantee` with the hash of `weights`, taken end to end."""
    digest = hashlib.sha256()
    for part in weights:
        digest.update(part)
    return dataclasses.replace(guarantee, weights_sha256=digest.hexdigest())


def write_guarantee(folder: Path, guarantee: Guarantee, weights: list[Path]) -> Guarantee:
    """Write the guarantee with the hash of the files `weights`, taken end to end."""
    if weights:
        guarantee = dataclasses.replace(guarantee, weights_sha256=sha256_of(*weights))
    replace_text(folder / "guarantee.json", guarantee.to_json())
    replace_text(folder / "guarantee.txt", f"{guarantee}\n")
    return guarantee


def write_run(
    path: Path,
    model: nn.Module,
    guarantee: Guarantee,
    *,
    public: Documents,
    internal: Documents,
    overwrite: bool,
    page: Callable[[Guarantee], Page] | None = None,
    weights: SplitWeights | None = None,
    processors: Sequence[Processor] = (),
    ledger: Ledger | None = None,
    predicts: str | None = None,
    inputs: str | None = None,
) -> Guarantee:
    """Write a run's folder, and return the guarantee as it is released.

    Args:
        path: The folder to write in.
        model: The trained model.
        guarantee: What covers it.
        public: JSON files for `release/`, by name.
        internal: JSON files for `internal/`, by name.
        overwrite: Replace a run that is already there.
        page: Makes the technical report from the released guarantee.
        weights: Which of the model's tensors to keep. By default, a frozen base is left out.
        processors: What else to save in `release/`.
        ledger: The ledger that was charged, whose state the report gives.
        predicts: What the model predicts, in words, if no `model.json` says.
        inputs: What it predicts that from.
    """
    check_finite(model, "They are not released.")
    if weights is None:
        weights = FrozenBase(model).split()
    files = weight_files(model, weights)
    for name in [*public, *internal]:
        if not re.fullmatch(r"[\w-]+\.json", name) or name.lower() in (*_RESERVED_NAMES, *files.documents):
            raise SettingError(f"An extra file needs a plain name of its own ending in .json, but is {name!r}.")
    texts = {
        "internal/README.txt": f"{INTERNAL_NOTICE}\n",
        **{f"release/{name}": _json(document) for name, document in {**public, **files.documents}.items()},
        **{f"internal/{name}": internal_json(document) for name, document in internal.items()},
    }
    with staged_run_folder(path, overwrite=overwrite) as stage:
        folder = stage / "release"
        for processor in processors:
            processor.save_pretrained(str(folder))
        _write_pieces(folder / files.name, files.pieces())
        guarantee = write_guarantee(folder, guarantee, [folder / files.name])
        if weights.spare:
            _write_pieces(stage / "internal" / SPARE_FILE, state_pieces(weights.spare))
        # A head on a pretrained model's features does not hold that model, but its description names it.
        encoder = public.get("model.json", {}).get("base_model")
        bases = weights.bases or ([Base(**encoder)] if isinstance(encoder, dict) and not files.library else [])
        if bases or files.library:
            texts["release/README.md"] = model_card(guarantee, bases, files.library)
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")
        details = None if page is None else page(guarantee)
        seal_release(folder, guarantee, details=details, ledger=ledger, predicts=predicts, inputs=inputs)
    return guarantee


def write_model(folder: Path, model: nn.Module, weights: SplitWeights, guarantee: Guarantee) -> None:
    """Write a model into `folder` as a release holds it, with its guarantee and nothing internal."""
    check_finite(model, "They are not saved.")
    files = weight_files(model, weights)
    with replacing(folder / files.name, parents=True) as file:
        file.writelines(files.pieces())
    for name, document in files.documents.items():
        replace_text(folder / name, _json(document))
    write_guarantee(folder, guarantee, [folder / files.name])


def _write_pieces(path: Path, pieces: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)


def read_weights(path: FilePath) -> tuple[StoredWeights, Guarantee]:
    """Return the weights in a run or release folder, and the guarantee that vouches for them."""
    guarantee = Guarantee.read(path)
    file = weights_file_in(guarantee_file.load(path)[0].parent)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read the weights {str(file)!r}: {error.strerror}.") from error
    if bound_to(guarantee, [data]) != guarantee:
        raise DataError(
            f"{str(file)!r} is not the file that its guarantee is for: their hashes differ. Get the original release."
        )
    return StoredWeights(file.parent, data), guarantee


def check_fit(model: nn.Module, weights: Mapping[str, object], source: str) -> None:
    """Refuse weights that `model` could not take whole, before any is copied."""
    check_shapes(model.state_dict(), weights, source)


def internal_json(document: Mapping[str, JsonValue]) -> str:
    """Return `document` as JSON that opens by saying that it is internal."""
    return _json({"notice": INTERNAL_NOTICE, **document})


def _json(document: Mapping[str, JsonValue]) -> str:
    return json.dumps(dict(document), indent=2) + "\n"
