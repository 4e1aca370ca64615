"""The one file that the coordinator and every site share. Reading it runs no code and needs no torch."""

import copy
import hashlib
import json
import secrets
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, Self

from hushgrad.accounting import Guarantee
from hushgrad.accounting.filters import Allowance
from hushgrad.accounting.guarantee_file import strict_json
from hushgrad.accounting.numerics import decimal_sum
from hushgrad.aliases import FilePath, JsonObject, JsonValue
from hushgrad.deployment import manifest_schema
from hushgrad.errors import DataError, SettingError
from hushgrad.files import check_new_file, replace_text
from hushgrad.version import __version__

FORMAT = {"format": "hushgrad-manifest", "format_version": 2}
# Version 2 adds optional keys only: a key holder, and a table whose schema is learned across the sites.
_READABLE_VERSIONS = (1, 2)
MAX_FILE_BYTES = 8 << 20
# A weight takes 8 bytes in double precision, or in a secure sum that is padded to twice its length.
_BYTES_PER_WEIGHT = 8
_BYTES_PER_ENCRYPTED_WEIGHT = 36
_BYTES_FOR_QUERIES = 64 << 20
_BYTES_PER_SITE = 512
_OVERHEAD_BYTES = 1 << 20


class _TrustWording(NamedTuple):
    """What a manifest tells its reader of a trust model: always, and if it tolerates no corrupt site."""

    summary: str
    without_corrupt_sites: str | None = None


_TRUST_WORDING = {
    "local": _TrustWording("each site adds all of its own noise"),
    "distributed": _TrustWording(
        "each site adds a share of the noise, and the coordinator sees only a secure sum",
        "THE BUDGET DOES NOT HOLD AGAINST ANY OTHER SITE, which knows its share of the noise",
    ),
    "central": _TrustWording("THE COORDINATOR AND THE NETWORK SEE EACH SITE'S UPDATES WITHOUT NOISE"),
}
KEY_HOLDER_WARNING = "IF IT COLLUDES WITH THE COORDINATOR, OR THE COORDINATOR CHEATS, EACH SITE'S UPDATE CAN BE READ"


class SiteEntry(NamedTuple):
    """A site as it is listed. `size` is its declared number of units, or None where whole sites are protected."""

    name: str
    key: bytes
    size: int | None


@dataclass(frozen=True, repr=False)
class Manifest:
    """What a federation trains, who takes part, and at what cost. Each manifest is one run.

    Make one with `create` or `from_draft`, or open one with `read`. Print it for what a site's people read before they
    approve its `digest`. `manifest[key]` gives a copy of one entry: the content itself is held as canonical JSON, so
    that nothing can change under its hash.

    Attributes:
        folder: Where the task file lies, if there is one.
    """

    _text: str
    folder: Path

    @classmethod
    def create(cls, draft: Mapping[str, JsonValue], folder: FilePath = ".") -> Self:
        """Complete a draft with its defaults, its noise, the hashes of the code and a nonce. This runs a task file.

        Args:
            draft: Plain data with the keys `name`, `coordinator`, `task`, `training` and `sites`, and optionally
                `unit`, `evaluation` and `key_holder`. Any other key is refused.
            folder: Where the draft's paths start from.

        Returns:
            A new manifest. Another from the same draft has another nonce, and so is a new charge.

        Raises:
            SettingError: If the draft is malformed, or asks for what is not available between machines.
            DataError: If a file that it names cannot be read.
        """
        from hushgrad.deployment.agreement import Agreement, complete_draft
        from hushgrad.deployment.task import pinned_base

        data = manifest_schema.validate(_as_plain_data(draft), sealed=False)
        task = data["task"]
        if "schema" in task:
            task["schema"] = _embedded_schema(task, Path(folder))
        code = {"version": __version__, **code_hashes(task, Path(folder))}
        content = {**data, "code": code, "nonce": secrets.token_hex(16)}
        if "text" in task or "image" in task:
            task |= pinned_base(cls(_canonical_json(content), Path(folder).absolute()))
        unsealed = cls(_canonical_json(content), Path(folder).absolute())
        manifest = cls.from_dict({**FORMAT, **complete_draft(unsealed)}, folder)
        # What no site would accept, or what would not learn, is best found before anybody is asked to approve it.
        Agreement(manifest).feasibility().warn()
        return manifest

    @classmethod
    def from_draft(cls, path: FilePath) -> Self:
        """Make a manifest from a draft in TOML, as `create` does.

        Args:
            path: The draft's file. Its own paths start from its folder.

        Returns:
            A new manifest.
        """
        return cls.create(read_draft(path), Path(path).parent)

    @classmethod
    def from_dict(cls, data: object, folder: FilePath = ".") -> Self:
        """Rebuild a manifest from what `to_dict` gave. This runs no code.

        Args:
            data: The manifest's content.
            folder: Where its task file lies.

        Returns:
            The manifest, with the same hash as before.

        Raises:
            DataError: If `data` is no manifest, or is of another format version.
            SettingError: If an entry is malformed.
        """
        if not isinstance(data, dict) or data.get("format") != FORMAT["format"]:
            raise DataError("This is not a Hushgrad manifest. A draft must first be made into one.")
        version = data.get("format_version")
        if type(version) is not int or version not in _READABLE_VERSIONS:
            raise DataError(
                f"The manifest has format version {version!r:.20}, and this release reads up to "
                f"{FORMAT['format_version']}. Run the same Hushgrad everywhere."
            )
        content = {key: value for key, value in _as_plain_data(data).items() if key not in FORMAT}
        content = manifest_schema.validate(content, sealed=True)
        return cls(_canonical_json({**FORMAT, "format_version": version, **content}), Path(folder).absolute())

    @classmethod
    def read(cls, path: FilePath) -> Self:
        """Open a manifest's file. This runs no code.

        Args:
            path: A JSON file of at most 8 MiB. Any task file lies beside it.

        Returns:
            The manifest.

        Raises:
            DataError: If the file cannot be read, or is no manifest.
            SettingError: If an entry is malformed.
        """
        return cls.from_dict(read_json(Path(path), "manifest"), Path(path).parent)

    def write(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the manifest as JSON, to send to every party.

        Args:
            path: The file to write.
            overwrite: Replace a file that is already there.

        Raises:
            OutputError: If the file exists and may not be replaced.
        """
        check_new_file(Path(path), overwrite=overwrite)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        replace_text(Path(path), json.dumps(self.to_dict(), indent=2) + "\n")

    def to_dict(self) -> JsonObject:
        """Return a copy of the whole content, as plain data."""
        return json.loads(self._text)

    def __getitem__(self, name: str) -> JsonValue:
        return copy.deepcopy(self._content[name])

    @cached_property
    def _content(self) -> JsonObject:
        return self.to_dict()

    @cached_property
    def digest(self) -> str:
        """What a site approves: the SHA-256 of the content, however the file is indented."""
        return hashlib.sha256(self._text.encode()).hexdigest()

    @cached_property
    def sites(self) -> tuple[SiteEntry, ...]:
        """Each site's `name`, public `key` and declared `size`. A site's number is its index here."""
        return tuple(SiteEntry(site["name"], bytes.fromhex(site["key"]), site.get("size")) for site in self["sites"])

    @cached_property
    def key_holder(self) -> SiteEntry | None:
        """The party that decrypts the sums of homomorphic aggregation, or None without that."""
        holder = self._content.get("key_holder")
        return None if holder is None else SiteEntry(holder["name"], bytes.fromhex(holder["key"]), None)

    @property
    def parties(self) -> tuple[SiteEntry, ...]:
        """All who connect to the coordinator: the sites, and then any key holder."""
        return self.sites if self.key_holder is None else (*self.sites, self.key_holder)

    @property
    def budget(self) -> Allowance:
        """The `epsilon` and `delta` that the manifest states for training and evaluation together."""
        stages = [self._content[stage] for stage in ("training", "evaluation") if stage in self._content]
        return Allowance(*(float(decimal_sum([stage[name] for stage in stages])) for name in ("epsilon", "delta")))

    @cached_property
    def coordinator(self) -> bytes:
        """The coordinator's public key."""
        return bytes.fromhex(self["coordinator"])

    @cached_property
    def largest_message(self) -> int:
        """The most bytes in a request or a reply, which follow from the weights, the sites and any queries."""
        per_weight = _BYTES_PER_WEIGHT if self.key_holder is None else _BYTES_PER_ENCRYPTED_WEIGHT
        for_queries = _BYTES_FOR_QUERIES if "queries" in self["noise"] else 0
        return per_weight * self["weights"] + _BYTES_PER_SITE * len(self.sites) + for_queries + _OVERHEAD_BYTES

    @property
    def guarantee(self) -> Guarantee:
        """The guarantee of training and evaluation together, worked out afresh. This runs a task file."""
        from hushgrad.deployment.agreement import Agreement

        return Agreement(self).guarantee

    def check_code(self) -> None:
        """Check that the installed Hushgrad and the task's files are those whose hashes the manifest lists.

        Raises:
            SettingError: If one differs.
        """
        listed = self["code"]
        found = code_hashes(self["task"], self.folder)
        if found["hushgrad"] != listed["hushgrad"]:
            raise SettingError(
                f"The manifest is for Hushgrad {listed['version']!r:.40} with code hash {listed['hushgrad'][:12]}, but "
                f"this is {__version__} with {found['hushgrad'][:12]}. Install the same release everywhere."
            )
        for name, digest in found["files"].items():
            if digest != listed["files"][name]:
                raise SettingError(
                    f"{str(self.folder / name)!r} is not the file that the manifest lists: their hashes differ. "
                    "Get the original, or make and approve a new manifest."
                )

    def __repr__(self) -> str:
        return f"<Manifest {self['name']!r} {self.digest[:12]}>"

    def __str__(self) -> str:
        data = self.to_dict()
        rows = [("Manifest", data["name"]), ("Hash", self.digest), *_privacy_rows(self), *_task_rows(data)]
        rows.append(("Coordinator", data["coordinator"]))
        for number, site in enumerate(self.sites):
            size = f" ({site.size:,})" if site.size else ""
            rows.append(("Sites" if number == 0 else "", f"{site.key.hex()} {site.name}{size}"))
        if self.key_holder is not None:
            rows.append(("Key holder", f"{self.key_holder.key.hex()} {self.key_holder.name}"))
            rows.append(("", KEY_HOLDER_WARNING))
        return "\n".join(f"{label:<13}{text}" for label, text in rows)


def read_draft(path: FilePath) -> JsonObject:
    """Return the content of a draft's TOML file, unchecked."""
    return read_toml(Path(path), "draft")


def read_toml(path: Path, kind: str) -> JsonObject:
    """Return the content of a TOML file of at most 8 MiB, unchecked. Errors call the file a `kind`, such as "draft"."""
    return _parse_file(path, tomllib.loads, kind, "TOML")


def read_json(path: Path, kind: str) -> JsonValue:
    """Return the content of a JSON file, as `read_toml` does."""
    return _parse_file(path, strict_json, kind, "JSON")


def _embedded_schema(task: JsonObject, folder: Path) -> JsonObject:
    from hushgrad.tables.schema import read_schema

    source = task["schema"]
    schema = read_schema(folder / source if isinstance(source, str) else source)
    if not schema.closed and "columns" not in task:
        raise SettingError(
            "Nobody in a federation holds all the data, so its list of inputs must be complete. Give the task's "
            'columns, or put "other_columns": "ignore" in the schema.'
        )
    return schema.to_dict()


def code_hashes(task: Mapping[str, JsonValue], folder: Path) -> JsonObject:
    """Return the hashes of the installed Hushgrad and of the task's files in `folder`, as a manifest lists them."""
    names = manifest_schema.task_files(task)
    files = {name: hashlib.sha256(_read_file(folder / name, "task file")).hexdigest() for name in names}
    return {"hushgrad": _installed_hash(), "files": files}


@cache
def _installed_hash() -> str:
    package = Path(__file__).parents[1]
    files = {
        file.relative_to(package).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in package.rglob("*.py")
    }
    return hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()


def _read_file(path: Path, kind: str) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise DataError(f"The {kind} {str(path)!r} must be a regular file of at most {MAX_FILE_BYTES:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read the {kind} {str(path)!r}: {error.strerror}.") from error


def _parse_file(path: Path, parse: Callable[[str], JsonValue], kind: str, form: str) -> JsonValue:
    content = _read_file(path, kind)
    try:
        return parse(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise DataError(f"The {kind} {str(path)!r} is not {form} in UTF-8: {error}.") from error


def _as_plain_data(data: object) -> JsonValue:
    try:
        return json.loads(_canonical_json(data))
    except (TypeError, ValueError, RecursionError) as error:
        raise SettingError(f"A manifest holds only texts, finite numbers, lists and tables: {error}.") from error


def _canonical_json(data: object) -> str:
    # Keys keep their order, since that of a schema's columns is the order of the model's inputs.
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def _privacy_rows(manifest: Manifest) -> list[tuple[str, str]]:
    """The rows of a printed manifest that say what is protected, from whom, and at what cost."""
    data = manifest.to_dict()
    training = data["training"]
    evaluation = data.get("evaluation")
    wording = _TRUST_WORDING[training["trust"]]
    rows = [
        ("Protects", "each site as a whole" if training["protect"] == "client" else f"each {data['unit']}"),
        ("Trust", f"{training['trust']}: {wording.summary}"),
    ]
    if wording.without_corrupt_sites and training.get("tolerate_corrupt") == 0:
        rows.append(("", wording.without_corrupt_sites))
    epsilon, delta = manifest.budget
    other_settings = {name: value for name, value in training.items() if name not in ("protect", "trust")}
    noise_range = sorted({min(data["noise"]["training"]), max(data["noise"]["training"])})
    return [
        *rows,
        ("Budget", f"epsilon {epsilon:g}, delta {delta:g} in all"),
        ("Training", _format_settings(other_settings)),
        ("Noise", f"multiplier {' to '.join(f'{multiplier:.4g}' for multiplier in noise_range)}"),
        ("Evaluation", _format_settings(evaluation) if evaluation else "none"),
    ]


def _task_rows(data: Mapping[str, JsonValue]) -> list[tuple[str, str]]:
    """The rows of a printed manifest that say what is trained, and by which code."""
    task = data["task"]
    code = data["code"]
    settings = {name: value for name, value in task.items() if name not in ("schema", "target", "columns")}
    rows = [("Task", f"{_format_settings(settings)}; {data['weights']:,} trained weights")]
    if task["kind"] == "table":
        rows += _table_rows(task)
    rows.append(("Code", f"Hushgrad {code['version']} {code['hushgrad']}"))
    return rows + [("", f"{name} {digest}") for name, digest in code["files"].items()]


def table_columns(task: Mapping[str, JsonValue]) -> tuple[str, list[str]]:
    """Return the names of the target and the inputs of a table's `task`. Its schema need not have been checked."""
    schema = task.get("schema", {})
    entries = schema["columns"] if isinstance(schema.get("columns"), list) else []
    declared = [str(entry.get("name") if isinstance(entry, dict) else entry) for entry in entries]
    inputs = [*declared, *task.get("columns", []), *(task[key] for key in ("text", "image") if key in task)]
    return str(task.get("target") or schema.get("target")), list(dict.fromkeys(inputs))


def _table_rows(task: Mapping[str, JsonValue]) -> list[tuple[str, str]]:
    """The rows that say which of its columns a site is asked to give."""
    target, inputs = table_columns(task)
    schema = task.get("schema", {})
    values = {name: schema[name] for name in ("classes", "range") if name in schema}
    return [("Predicts", _format_settings({"column": target, **values})), ("From", ", ".join(map(_quote, inputs)))]


def _format_settings(values: Mapping[str, JsonValue]) -> str:
    return ", ".join(f"{name} {_quote(value)}" for name, value in values.items())


def _quote(value: object) -> str:
    """`value` as JSON, with escapes for whatever could steer a terminal."""
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in json.dumps(value, ensure_ascii=False))
