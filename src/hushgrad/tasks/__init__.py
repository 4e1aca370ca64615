"""Learning problems: the sources that they come from, the built-in models, and training one to a release."""

from typing import TYPE_CHECKING

from hushgrad import lazy

if TYPE_CHECKING:
    from hushgrad.tasks.folder import Outcome
    from hushgrad.tasks.recipes import Recipe
    from hushgrad.tasks.run import train_task
    from hushgrad.tasks.settings import Settings
    from hushgrad.tasks.settling import settle
    from hushgrad.tasks.sources import open_task
    from hushgrad.tasks.task import Task

__all__ = ["Outcome", "Recipe", "Settings", "Task", "open_task", "settle", "train_task"]

# Reading a table needs no torch.
__getattr__ = lazy.exports(
    __name__,
    {
        "Outcome": "folder",
        "Recipe": "recipes",
        "Settings": "settings",
        "Task": "task",
        "open_task": "sources",
        "settle": "settling",
        "train_task": "run",
    },
)
