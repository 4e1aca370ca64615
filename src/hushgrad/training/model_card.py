"""The `README.md` of a release that Hugging Face's libraries load, or that rests on a frozen base."""

import json
import textwrap
from collections.abc import Sequence

from hushgrad.accounting import Guarantee
from hushgrad.training.frozen_base import Base

_LOADING = {
    "peft": "Load this folder with `from_pretrained`, of transformers or of PEFT's `AutoPeftModel` classes.",
    "transformers": "Load this folder with transformers' `from_pretrained`.",
    None: "Load this folder with `hushgrad.load`.",
}


def model_card(guarantee: Guarantee, bases: Sequence[Base], library: str | None) -> str:
    """Return a model card that names the bases and states the guarantee."""
    header: dict[str, object] = {"library_name": library or "hushgrad", "tags": ["differential-privacy"]}
    on_hub = [base.name for base in bases if base.revision is not None]
    if on_hub:
        header["base_model"] = on_hub
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        "# A model trained with differential privacy",
        _LOADING[library],
    ]
    if bases:
        parts += ["It holds only what was trained. The other weights are those of:", _verbatim(*bases)]
    parts += [
        "## The guarantee",
        "`hushgrad verify` checks the files in this folder, and recomputes epsilon from `guarantee.json`.",
        _verbatim(guarantee),
    ]
    return "\n\n".join(parts) + "\n"


def _verbatim(*texts: object) -> str:
    """Return a code block, in which users' names and notes cannot act as Markdown or HTML."""
    return textwrap.indent("\n".join(map(str, texts)), "    ")
