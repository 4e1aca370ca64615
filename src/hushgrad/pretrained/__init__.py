"""Pretrained models, and the sources of text, chats and images that are trained on them."""

from hushgrad.errors import SettingError
from hushgrad.version import TRANSFORMERS_REQUIREMENT

try:
    from transformers.utils.versions import require_version

    require_version(TRANSFORMERS_REQUIREMENT)
except ImportError as error:
    raise SettingError(
        f"Pretrained models need an extra, with {TRANSFORMERS_REQUIREMENT}. In a clone: pip install '.[huggingface]'"
    ) from error
