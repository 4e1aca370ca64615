"""Names that are moving to `autosave` and `resume_key`."""

from hushgrad.training.autosave import remove_checkpoint as remove
from hushgrad.training.resume_key import plain, refuse_difference

__all__ = ["plain", "refuse_difference", "remove"]
