"""What the server and every client must agree on before a round of secure aggregation, and all that follows from it."""

import json
import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from hushgrad import checks
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.secure.graph import degree_and_threshold
from hushgrad.federated.secure.keys import fingerprint

MAX_CLIENTS = 10_000
MAX_VECTOR_LENGTH = 1 << 28
MAX_SUM = (1 << 31) - 1


@dataclass(frozen=True, kw_only=True)
class SumBounds:
    """What one sum may hold, however its vectors are hidden: `clients` vectors of `length` bounded integers.

    Each party builds its own from what it has agreed to, and refuses messages made under any others.

    Args:
        round_id: Names the run, round and group, in 1 to 256 characters.
        clients: The number of clients, from 2 to 10,000. They are numbered from 0.
        length: The number of values in each vector.
        bound: The largest magnitude of a value before its client adds noise.
        noise: The scale of the Skellam or discrete Gaussian noise that each client adds to each value.
        corrupt: The largest fraction of the clients that may tell the server all that they know.
        dropout: The largest fraction of the clients that may leave.
        privacy_failure: The highest probability that some noise is beyond `limit`, and that masks expose more than
            the honest survivors' sum.

    Raises:
        SettingError: If a value is out of range, fewer than two honest clients would be left, or the sum could need
            more than 32 bits.
    """

    round_id: str
    clients: int
    length: int
    bound: int
    noise: float = 0.0
    corrupt: float = 0.2
    dropout: float = 0.2
    privacy_failure: float = 2.0**-40

    def __post_init__(self) -> None:
        if not isinstance(self.round_id, str) or not 0 < len(self.round_id) <= 256:
            raise SettingError(f"round_id must be text of 1 to 256 characters, but is {self.round_id!r:.80}.")
        self._check_count("clients", 2, MAX_CLIENTS, "Sum smaller groups separately.")
        self._check_count("length", 1, MAX_VECTOR_LENGTH, "Sum the vector in parts.")
        self._check_count("bound", 1, MAX_SUM, "Round to a coarser grid.")
        self._check_number("noise", "at least 0 and below 2^31", lambda x: 0 <= x <= MAX_SUM)
        for name in ("corrupt", "dropout"):
            self._check_number(name, "a fraction of at least 0 and below 1", lambda x: 0 <= x < 1)
        self._check_probability("privacy_failure")
        if self.least_honest < 2:
            raise SettingError(
                f"corrupt={self.corrupt:g} and dropout={self.dropout:g} leave fewer than 2 honest survivors among "
                f"{self.clients} clients, and a sum of one hides nothing. Lower either, or add clients."
            )
        if self.clients * self.limit > MAX_SUM:
            raise SettingError(
                f"A sum of {self.clients:,} values of up to {self.limit:,} (bound and noise) needs {self.bits} bits, "
                f"and the most is 32. Round to a grid coarse enough that values stay within "
                f"{MAX_SUM // self.clients:,}, or sum smaller groups separately."
            )

    @property
    def least_survivors(self) -> int:
        """The fewest clients that a sum may hold. Clients go on only while this many remain."""
        return self.clients - self._count(self.dropout)

    @property
    def least_honest(self) -> int:
        """The fewest honest clients in any sum: those whose noise can be counted on."""
        return self.least_survivors - self._count(self.corrupt)

    @cached_property
    def limit(self) -> int:
        """The largest magnitude that a client may send, noise included.

        By Bernstein's inequality, the noise of any value of any client passes it with probability at most
        `privacy_failure`.
        """
        if not self.noise:
            return self.bound
        nats = math.log(2 * self.clients * self.length) - math.log(self.privacy_failure)
        return self.bound + math.ceil(self.noise * math.sqrt(2 * nats) + nats / 3)

    @property
    def bits(self) -> int:
        """The number of bits that it takes to tell apart all possible sums."""
        return (2 * self.clients * self.limit).bit_length()

    @cached_property
    def digest(self) -> bytes:
        """A hash of every field, and of what is derived in floating point, on which two machines could differ."""
        return fingerprint(json.dumps([*astuple(self), *self._derived]).encode())

    def client(self, index: int) -> int:
        """Return `index` as an int if it numbers one of the clients, or raise a SettingError."""
        if checks.count("client", index, least=0) >= self.clients:
            raise SettingError(f"client must be below {self.clients}, the number of clients, but is {index}.")
        return int(index)

    def vector(self, vector: ArrayLike) -> np.ndarray:
        """Return `vector` as an array if a client may send it, or raise a DataError."""
        try:
            values = np.asarray(vector)
        except (TypeError, ValueError, RuntimeError):
            raise DataError(f"The vector must be one array of {self.length:,} integers. Flatten it first.") from None
        if values.dtype.kind not in "iu" or values.shape != (self.length,):
            raise DataError(
                f"The vector must be {self.length:,} integers in one dimension, but is {values.dtype} of shape "
                f"{values.shape}. Scale, round and flatten it first."
            )
        if int(values.min()) < -self.limit or int(values.max()) > self.limit:
            raise DataError(
                f"The vector holds a value beyond ±{self.limit:,}, so the sum could wrap. Clip it, or raise bound."
            )
        return values

    @property
    def _derived(self) -> tuple[int, ...]:
        return self.limit, self.least_survivors

    def _count(self, fraction: float) -> int:
        # 0.29 * 100 falls just short of 29.
        return math.floor(fraction * self.clients + 1e-9)

    def _check_count(self, name: str, minimum: int, maximum: int, remedy: str) -> None:
        """Check the field `name`, and store it as an int."""
        value = checks.count(name, getattr(self, name), least=minimum)
        if value > maximum:
            raise SettingError(f"{name} must be at most {maximum:,}, but is {value:,}. {remedy}")
        object.__setattr__(self, name, value)

    def _check_probability(self, name: str) -> None:
        self._check_number(name, "a probability above 0 and below 1", lambda x: 0 < x < 1)

    def _check_number(self, name: str, constraint: str, holds: Callable[[float], bool]) -> None:
        """Check the field `name`, and store it as a float."""
        # Adding 0 turns -0.0 into 0.0, so that equal terms have equal digests.
        object.__setattr__(self, name, checks.number(name, getattr(self, name), constraint, holds) + 0.0)


@dataclass(frozen=True, kw_only=True)
class SumTerms(SumBounds):
    """The parameters of one round of masking: the fields of `SumBounds`, and the graph that follows from them.

    Args:
        abort_failure: The highest probability that the round is lost although no more than `dropout` leave.

    Raises:
        SettingError: As `SumBounds` does, or if a client would need more than 512 neighbours.
    """

    abort_failure: float = 2.0**-20

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_probability("abort_failure")
        _ = self.degree  # A graph that cannot be built is refused now, not in mid-round.

    @property
    def degree(self) -> int:
        """Each client's number of neighbours."""
        return self._graph[0]

    @property
    def threshold(self) -> int:
        """The Shamir threshold: how many neighbours it takes to rebuild a client's secret."""
        return self._graph[1]

    @property
    def width(self) -> int:
        """The number of bytes that a masked value takes."""
        return math.ceil(self.bits / 8)

    @property
    def modulus(self) -> int:
        """The number modulo which values are masked and added."""
        return 256**self.width

    @property
    def word(self) -> np.dtype:
        """The machine integer whose overflow is a multiple of the modulus."""
        return np.dtype("<u4" if self.width == 3 else f"<u{self.width}")

    def __str__(self) -> str:
        return (
            f"A sum of {self.least_survivors:,} to {self.clients:,} clients, at least {self.least_honest:,} of them "
            f"honest: {self.degree} neighbours each, threshold {self.threshold}, {8 * self.width} bits a value."
        )

    @cached_property
    def _graph(self) -> tuple[int, int]:
        corrupt = self._count(self.corrupt)
        dropouts = self._count(self.dropout)
        return degree_and_threshold(self.clients, corrupt, dropouts, self.privacy_failure, self.abort_failure)

    @property
    def _derived(self) -> tuple[int, ...]:
        return *super()._derived, *self._graph
