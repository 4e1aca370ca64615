"""Hugging Face's trainers with private gradients. They need the `huggingface` extra, and TRL's the `trl` extra."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from hushgrad.version import TRANSFORMERS_REQUIREMENT

try:
    from transformers.utils.versions import require_version

    require_version(TRANSFORMERS_REQUIREMENT)
except ImportError as error:
    raise ImportError(
        f"hushgrad.huggingface needs its extra, with {TRANSFORMERS_REQUIREMENT}. "
        "In a clone: pip install '.[huggingface]'"
    ) from error

from hushgrad.huggingface.trainer import PrivateTrainer

if TYPE_CHECKING:
    from hushgrad.huggingface.sft import PrivateSFTTrainer

__all__ = ["PrivateSFTTrainer", "PrivateTrainer"]


def __getattr__(name: str) -> object:
    if name != "PrivateSFTTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec("trl") is None:
        raise ImportError("PrivateSFTTrainer needs its extra. In a clone: pip install '.[trl]'")
    from hushgrad.huggingface.sft import PrivateSFTTrainer

    return PrivateSFTTrainer
