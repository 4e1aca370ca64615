"""Writing a run: `release/` for what the guarantee covers, `internal/` for the rest."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from hushgrad.accounting import Guarantee
from hushgrad.errors import ModelError, SettingError
from hushgrad.files import staged_run_folder

Documents = Mapping[str, Mapping[str, Any]]

_NOTICE = (
    "INTERNAL: computed from the private records without noise. The privacy guarantee does not cover this. "
    "Protect it as you do the records, and do not share it."
)


def serialised(model: nn.Module) -> bytes:
    tensors = {}
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise ModelError(f"The model's state {name!r} is a {type(value).__name__}; a release holds only tensors.")
        # Copied, so that tied weights stand under each of their names and `load_state_dict` finds them all.
        tensors[name] = value.to_dense().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def bound_to(guarantee: Guarantee, weights: bytes) -> Guarantee:
    return dataclasses.replace(guarantee, weights_sha256=hashlib.sha256(weights).hexdigest())


def write_run(
    path: Path,
    model: nn.Module,
    guarantee: Guarantee,
    *,
    public: Documents,
    internal: Documents,
    overwrite: bool,
) -> None:
    for name in [*public, *internal]:
        if not re.fullmatch(r"[\w-]+\.json", name) or name.lower() == "guarantee.json":
            raise SettingError(f"An extra file needs a plain name of its own ending in .json, but is {name!r}.")
    weights = serialised(model)
    guarantee = bound_to(guarantee, weights)
    texts = {
        "release/guarantee.json": guarantee.to_json(),
        "release/guarantee.txt": f"{guarantee}\n",
        "internal/README.txt": f"{_NOTICE}\n",
        **{f"release/{name}": _json(document) for name, document in public.items()},
        **{f"internal/{name}": _json({"notice": _NOTICE, **document}) for name, document in internal.items()},
    }
    with staged_run_folder(path, overwrite=overwrite) as stage:
        (stage / "release" / "model.safetensors").write_bytes(weights)
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")


def _json(document: Mapping[str, Any]) -> str:
    return json.dumps(dict(document), indent=2) + "\n"
