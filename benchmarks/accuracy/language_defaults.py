"""examples/repeated_secret.py with its products in bfloat16, which halves its time on a CPU that has them.

python benchmarks/accuracy/language_defaults.py --chats chats.jsonl
"""

import sys
from pathlib import Path

from language_sweep import in_bfloat16

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    import repeated_secret

    repeated_secret.main(in_bfloat16)
