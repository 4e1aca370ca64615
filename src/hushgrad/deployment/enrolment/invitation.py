"""What a coordinator proposes, and the file that invites one party to it."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.deployment import manifest_schema
from hushgrad.deployment.manifest import Manifest, code_hashes, read_json, table_columns
from hushgrad.deployment.manifest_schema import check_keys
from hushgrad.errors import DataError, SettingError
from hushgrad.files import replacing
from hushgrad.tables.headers import folded
from hushgrad.version import __version__

FORMAT = {"format": "hushgrad-invitation", "format_version": 1}
# Each party's name becomes that of a file.
_PARTY_NAME = re.compile(r"\w[\w .-]{0,59}")
# No key by which a site would run or download anything before its people have approved.
_TASK_KEYS = ("schema", "task", "model", "holdout")
DEFAULT_HOLDOUT = 0.2
_MIN_SITES_FOR_DISTRIBUTED = 3
_PLACEHOLDER_SIZE = 100


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A manifest's draft for a table, without what the parties bring: their keys, their sizes and the columns.

    Attributes:
        sites: The sites' names.
        key_holder: The name of the key holder of homomorphic aggregation, if there is one.
        drop: Columns that are not to be learned from, even if every site has them.
    """

    name: str
    unit: str
    task: JsonObject
    training: JsonObject
    evaluation: JsonObject | None = None
    sites: Sequence[str]
    key_holder: str | None = None
    drop: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("sites", "drop"):
            limits.instance(name, getattr(self, name), list, tuple)
            object.__setattr__(self, name, tuple(limits.text(f"each of {name}", each) for each in getattr(self, name)))
        for party in self.parties:
            if not isinstance(party, str) or not _PARTY_NAME.fullmatch(party):
                raise SettingError(
                    f"{party!r:.80} cannot name a party. Use up to 60 letters, digits, spaces, dots, _ and -, and "
                    "give --site once for each site."
                )
        if len({party.casefold() for party in self.parties}) < len(self.parties):
            raise SettingError("Two parties have the same name. Give each its own.")
        check_keys("The proposed task", self.task, ("kind", "target"), _TASK_KEYS)
        checks.choice("The proposed task's kind", self.task["kind"], ("table",))
        limits.instance("The proposed schema", self.task.get("schema", {}), dict)
        limits.instance("The proposed training", self.training, dict)
        checks.choice("protect", self.training.get("protect"), ("record",))
        manifest_schema.validate(self.placeholder_draft(), sealed=False)
        if self.unit.casefold() == self.target.casefold():
            raise SettingError(f"The target {self.target!r} cannot also be the unit.")

    @classmethod
    def create(
        cls,
        *,
        target: str,
        unit: str,
        epsilon: float,
        sites: Sequence[str],
        name: str | None = None,
        key_holder: str | None = None,
        drop: Sequence[str] = (),
        evaluation_epsilon: float | None = None,
        schema: Path | None = None,
        task: str | None = None,
        model: str | None = None,
        holdout: float = DEFAULT_HOLDOUT,
        **training: JsonValue,
    ) -> Self:
        """Return the proposal for the options of `hushgrad coordinate`. `training` has more keys for the draft.

        `epsilon` is the whole cost, of which `evaluation_epsilon` pays for released test metrics. With two sites the
        default trust is local, since each would know the other's share of distributed noise.
        """
        from hushgrad.tables.schema import read_schema

        declared = None if schema is None else read_schema(schema).to_dict()
        optional = {"schema": declared, "task": task, "model": model}
        given = {key: value for key, value in optional.items() if value is not None}
        trust = "distributed" if len(sites) >= _MIN_SITES_FOR_DISTRIBUTED else "local"
        training = {"protect": "record", "trust": trust, "epsilon": epsilon, **training}
        if key_holder is not None:
            training["secure_sum"] = "homomorphic"
        evaluation = None
        if evaluation_epsilon is not None:
            if evaluation_epsilon >= epsilon or not holdout:
                raise SettingError("--evaluation-epsilon is a part of --epsilon, and needs a --holdout above 0.")
            evaluation = {"epsilon": evaluation_epsilon}
            training["epsilon"] = float(f"{epsilon - evaluation_epsilon:.12g}")
            if "delta" in training:
                evaluation["delta"] = training["delta"] = training["delta"] / 2
        return cls(
            name=name or f"A model of {target}"[: manifest_schema.MAX_NAME_LENGTH],
            unit=unit,
            task={"kind": "table", "target": target, "holdout": holdout, **given},
            training=training,
            evaluation=evaluation,
            sites=sites,
            key_holder=key_holder,
            drop=drop,
        )

    @classmethod
    def from_dict(cls, data: JsonValue) -> Self:
        """Return the proposal that `dataclasses.asdict` gave `data` for, or raise a SettingError."""
        return cls(**check_keys("The proposal", data, [field.name for field in fields(cls)], ()))

    @property
    def parties(self) -> tuple[str, ...]:
        """The names of all who are invited: the sites, and then any key holder."""
        return (*self.sites, *([] if self.key_holder is None else [self.key_holder]))

    @property
    def target(self) -> str:
        """The column to predict."""
        return str(self.task["target"])

    @property
    def declared_columns(self) -> list[str]:
        """The inputs that the proposed schema lists, which every site must have."""
        return table_columns(self.task)[1]

    @property
    def epsilon(self) -> float:
        """The cost of training and evaluation together."""
        return float(sum(stage["epsilon"] for stage in (self.training, self.evaluation) if stage))

    def draft(
        self, coordinator: str, keys: Mapping[str, str], sizes: Mapping[str, int], columns: Sequence[str]
    ) -> JsonObject:
        """Return the manifest's draft, given the coordinator's key, each party's key and each site's size by name."""
        draft: JsonObject = {
            "name": self.name,
            "unit": self.unit,
            "coordinator": coordinator,
            "task": {**self.task, "columns": list(columns)},
            "training": dict(self.training),
            "sites": [{"name": name, "key": keys[name], "size": sizes[name]} for name in self.sites],
        }
        if self.evaluation is not None:
            draft["evaluation"] = self.evaluation
        if self.key_holder is not None:
            draft["key_holder"] = {"name": self.key_holder, "key": keys[self.key_holder]}
        return draft

    def placeholder_draft(self) -> JsonObject:
        """Return a draft with made-up keys, sizes and columns, by which the settings can be checked at once."""
        keys = {name: f"{number:064x}" for number, name in enumerate(self.parties, 1)}
        columns = self.declared_columns or ["(any input)"]
        return self.draft("0" * 64, keys, dict.fromkeys(self.sites, _PLACEHOLDER_SIZE), columns)

    def check_manifest(self, manifest: Manifest, coordinator: str) -> None:
        """Refuse a `manifest` that departs from this proposal. It may add defaults, which the terms then show."""
        found = manifest.to_dict()
        if [party.name for party in manifest.parties] != list(self.parties):
            raise _departs("parties")
        keys = {party.name: party.key.hex() for party in manifest.parties}
        sizes = {site.name: site.size or 0 for site in manifest.sites}
        columns = found["task"].get("columns", [])
        if not set(map(folded, self.drop)).isdisjoint(map(folded, columns)):
            raise _departs("columns")
        expected = self.draft(coordinator, keys, sizes, columns)
        for key in ("name", "unit", "coordinator", "task", "key_holder"):
            if found.get(key) != expected.get(key):
                raise _departs(key)
        for key in ("training", "evaluation"):
            if (key in found) != (key in expected) or not expected.get(key, {}).items() <= found.get(key, {}).items():
                raise _departs(key)


@dataclass(frozen=True, kw_only=True)
class Invitation:
    """All that one party needs to enrol. Whoever holds an unused one can take that party's place.

    Attributes:
        party: The invited party's name.
        token: The secret that admits it.
        expires: When an unused invitation stops working, in seconds since 1970.
        address: Where the coordinator is reached, as HOST:PORT.
        certificate: The coordinator's TLS certificate, in PEM format. No other is trusted.
        coordinator: The key that the manifest must list as the coordinator's.
        code: The hash of the coordinator's Hushgrad, and `version` its version.
    """

    party: str
    token: str
    expires: int
    address: str
    certificate: str
    coordinator: str
    version: str
    code: str
    proposal: Proposal

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Open an invitation's file, or return None if it is JSON of another kind, such as a manifest.

        Raises:
            DataError: If the file cannot be read, or is a damaged invitation.
        """
        data = read_json(path, "invitation or manifest")
        if not isinstance(data, dict) or data.get("format") != FORMAT["format"]:
            return None
        try:
            if data.get("format_version") != FORMAT["format_version"]:
                raise SettingError("It is of another version.")
            names = [field.name for field in fields(cls)]
            check_keys("It", data, [*FORMAT, *names], ())
            for name in ("party", "address", "certificate", "version"):
                limits.instance(name, data[name], str)
            for name in ("token", "coordinator", "code"):
                limits.hex_digits(name, data[name], 64)
            limits.at_most("expires", checks.count("expires", data["expires"]), 2**35)
            proposal = Proposal.from_dict(data["proposal"])
            checks.choice("party", data["party"], proposal.parties)
        except SettingError as error:
            raise DataError(f"The invitation {str(path)!r} cannot be used. {error} Ask for it again.") from error
        return cls(proposal=proposal, **{name: data[name] for name in names if name != "proposal"})

    def write(self, path: Path) -> None:
        """Write the invitation as an owner-only JSON file."""
        with replacing(path, mode=0o600, parents=True) as file:
            file.write(f"{json.dumps({**FORMAT, **asdict(self)}, indent=2)}\n".encode())

    def check_code(self) -> None:
        """Refuse to enrol with another Hushgrad than the coordinator's, which the manifest would refuse later."""
        if self.code != installed_code():
            raise SettingError(
                f"The invitation is for Hushgrad {self.version!r:.40} with code hash {self.code[:12]}, but this is "
                f"{__version__} with {installed_code()[:12]}. Install the same release everywhere."
            )


def installed_code() -> str:
    """Return the hash of the installed Hushgrad."""
    return str(code_hashes({"kind": "table"}, Path())["hushgrad"])


def token_hash(token: str) -> str:
    """Return what a token is stored as."""
    return hashlib.sha256(token.encode()).hexdigest()


def format_time(seconds: int) -> str:
    """Return a moment, in seconds since 1970, for a message."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def _departs(part: str) -> SettingError:
    return SettingError(
        f"The coordinator's manifest differs from the invitation in its {part}. Nothing was approved. Tell the other "
        "sites, and ask for a new invitation."
    )
