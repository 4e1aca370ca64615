"""What to tell someone who has not chosen an epsilon."""

import math
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from hushgrad.aliases import KeywordArguments
from hushgrad.errors import SettingError

_LEVELS = {
    1: "strong: for sensitive data, or a model that will be published",
    3: "moderate: a common balance of privacy and accuracy",
    8: "weak: guards against memorising a record, but promises little",
}


def require_budget(privacy: KeywordArguments, arguments: Sequence[str]) -> None:
    """Raise SettingError, with advice on choosing one, unless an epsilon or a noise multiplier was given."""
    if privacy.keys().isdisjoint(("epsilon", "noise_multiplier")):
        raise SettingError(choose_epsilon(arguments))


def choose_epsilon(arguments: Sequence[str]) -> str:
    """Return an explanation of epsilon that ends in `arguments` as a command to paste, with an epsilon added."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    command = [*_program(), *arguments[:end], "--epsilon", "3", *arguments[end:]]
    return "\n".join(
        [
            "Choose a privacy budget with --epsilon. It has no default, because it is your decision.",
            "",
            "Epsilon limits how much one person's record can change the probability of any conclusion",
            "drawn from the result. Smaller is more private, and costs more accuracy.",
            "",
            *(
                f"  --epsilon {level}   up to {math.ceil(math.exp(level)):>5,} times   {meaning}"
                for level, meaning in _LEVELS.items()
            ),
            "",
            "For example:",
            "",
            f"  {shlex.join(command)}",
        ]
    )


def _program() -> list[str]:
    """How to start this program again, which by its bare name works only if it is on the path."""
    if shutil.which("hushgrad"):
        return ["hushgrad"]
    return [sys.argv[0]] if Path(sys.argv[0]).name == "hushgrad" else [sys.executable, "-m", "hushgrad"]
