"""Writing a run: `release/` for what the guarantee covers, `internal/` for the rest."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from hushgrad.accounting import Guarantee, guarantee_file
from hushgrad.aliases import FilePath, JsonValue
from hushgrad.errors import DataError, ModelError, SettingError
from hushgrad.files import replace_text, staged_run_folder
from hushgrad.report import Page
from hushgrad.training.divergence import check_finite

Documents = Mapping[str, Mapping[str, JsonValue]]

INTERNAL_NOTICE = (
    "INTERNAL: computed from the private records without noise. The privacy guarantee does not cover this. "
    "Protect it as you do the records, and do not share it."
)


def serialised(model: nn.Module) -> bytes:
    """Return the model's `state_dict` as the bytes of `model.safetensors`."""
    tensors = {}
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise ModelError(f"The model's state {name!r} is a {type(value).__name__}; a release holds only tensors.")
        # Copied, so that tied weights stand under each of their names and `load_state_dict` finds them all.
        tensors[name] = value.to_dense().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def bound_to(guarantee: Guarantee, weights: Iterable[bytes]) -> Guarantee:
    """Return `guarantee` with the hash of `weights`, taken end to end."""
    digest = hashlib.sha256()
    for part in weights:
        digest.update(part)
    return dataclasses.replace(guarantee, weights_sha256=digest.hexdigest())


def write_guarantee(folder: Path, guarantee: Guarantee, weights: list[Path]) -> Guarantee:
    """Write the guarantee with the hash of the files `weights`, taken end to end."""
    if weights:
        guarantee = bound_to(guarantee, (file.read_bytes() for file in weights))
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
) -> Guarantee:
    """Write a run's folder, and return the guarantee as it is released. `page` makes `release/report.html` of that."""
    check_finite(model, "They are not released.")
    for name in [*public, *internal]:
        if not re.fullmatch(r"[\w-]+\.json", name) or name.lower() == "guarantee.json":
            raise SettingError(f"An extra file needs a plain name of its own ending in .json, but is {name!r}.")
    texts = {
        "internal/README.txt": f"{INTERNAL_NOTICE}\n",
        **{f"release/{name}": _json(document) for name, document in public.items()},
        **{f"internal/{name}": internal_json(document) for name, document in internal.items()},
    }
    with staged_run_folder(path, overwrite=overwrite) as stage:
        weights = stage / "release" / "model.safetensors"
        weights.write_bytes(serialised(model))
        guarantee = write_guarantee(weights.parent, guarantee, [weights])
        if page is not None:
            texts["release/report.html"] = page(guarantee).to_html()
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")
    return guarantee


def read_weights(path: FilePath) -> tuple[dict[str, Tensor], Guarantee]:
    """Return the weights in a run or release folder, and the guarantee that vouches for them."""
    guarantee = Guarantee.read(path)
    file = guarantee_file.load(path)[0].with_name("model.safetensors")
    try:
        data = file.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read the weights {str(file)!r}: {error.strerror}.") from error
    if bound_to(guarantee, [data]) != guarantee:
        raise DataError(
            f"{str(file)!r} is not the file that its guarantee is for: their hashes differ. Get the original release."
        )
    return safetensors.torch.load(data), guarantee


def check_fit(model: nn.Module, weights: Mapping[str, object], source: str) -> None:
    """Refuse weights that `model` could not take whole, before any is copied."""
    own = {name: getattr(value, "shape", None) for name, value in model.state_dict().items()}
    given = {name: getattr(value, "shape", None) for name, value in weights.items()}
    for name in {**own, **given}:
        if name not in own or name not in given or own[name] != given[name]:
            there, here = (
                f"has shape {tuple(side[name] or ())}" if name in side else "is missing" for side in (given, own)
            )
            raise ModelError(f"{source} is for another model: {name!r} {there} there, and {here} in this model.")


def internal_json(document: Mapping[str, JsonValue]) -> str:
    """Return `document` as JSON that opens by saying that it is internal."""
    return _json({"notice": INTERNAL_NOTICE, **document})


def _json(document: Mapping[str, JsonValue]) -> str:
    return json.dumps(dict(document), indent=2) + "\n"
