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
from typing import Any, NamedTuple, Self

from hushgrad.accounting import Guarantee
from hushgrad.accounting.document import strict_json
from hushgrad.accounting.numerics import decimal_sum
from hushgrad.deployment import fields
from hushgrad.deployment.identity import Place
from hushgrad.errors import DataError, SettingError
from hushgrad.files import check_new_file, replace_text
from hushgrad.version import __version__

FORMAT = {"format": "hushgrad-manifest", "format_version": 1}
LARGEST_FILE = 8 << 20
# A weight takes 8 bytes in double precision, or in a secure sum that is padded to twice its length.
_BYTES_A_WEIGHT, _BYTES_A_SITE, _BYTES_BESIDE = 8, 512, 1 << 20


class Member(NamedTuple):
    """A site as it is listed. `size` is its declared number of units, or None where whole sites are protected."""

    name: str
    key: bytes
    size: int | None


@dataclass(frozen=True, repr=False)
class Manifest:
    """What is trained, by whom, and at what cost. `folder` is where a task file lies.

    It is held as canonical JSON, so that nothing can change under its hash.
    """

    _text: str
    folder: Path

    @classmethod
    def create(cls, draft: Mapping[str, Any], folder: Place = ".") -> Self:
        """Complete `draft` with its defaults, its noise, the hashes of the code and a nonce. This runs a task file."""
        from hushgrad.deployment.agreement import Agreement, completed

        data = fields.checked(_plain(draft), sealed=False)
        task = data["task"]
        if task["kind"] == "table":
            task["schema"] = _complete_schema(task["schema"], Path(folder))
        code = {"version": __version__, **code_hashes(task, Path(folder))}
        unsealed = cls(_canonical({**data, "code": code, "nonce": secrets.token_hex(16)}), Path(folder).absolute())
        manifest = cls.from_dict({**FORMAT, **completed(unsealed)}, folder)
        # What no site would accept, or what would not learn, is best found before anybody is asked to approve it.
        Agreement(manifest).warn_if_unlikely_to_learn()
        return manifest

    @classmethod
    def from_draft(cls, path: Place) -> Self:
        """As `create`, for a draft in TOML."""
        return cls.create(read_draft(path), Path(path).parent)

    @classmethod
    def from_dict(cls, data: object, folder: Place = ".") -> Self:
        if not isinstance(data, dict) or data.get("format") != FORMAT["format"]:
            raise DataError("This is not a Hushgrad manifest. A draft must first be made into one.")
        if data.get("format_version") != FORMAT["format_version"]:
            raise DataError(
                f"The manifest has format version {data.get('format_version')!r:.20}, and this release reads "
                f"{FORMAT['format_version']}. Run the same Hushgrad everywhere."
            )
        content = fields.checked({key: value for key, value in _plain(data).items() if key not in FORMAT}, sealed=True)
        return cls(_canonical({**FORMAT, **content}), Path(folder).absolute())

    @classmethod
    def read(cls, path: Place) -> Self:
        return cls.from_dict(_parsed(Path(path), strict_json, "manifest"), Path(path).parent)

    def write(self, path: Place, *, overwrite: bool = False) -> None:
        check_new_file(Path(path), overwrite=overwrite)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        replace_text(Path(path), json.dumps(self.to_dict(), indent=2) + "\n")

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self._text)

    def __getitem__(self, name: str) -> Any:
        return copy.deepcopy(self._content[name])

    @cached_property
    def _content(self) -> dict[str, Any]:
        return self.to_dict()

    @cached_property
    def digest(self) -> str:
        """What a site approves: the SHA-256 of the content, however the file is indented."""
        return hashlib.sha256(self._text.encode()).hexdigest()

    @cached_property
    def sites(self) -> tuple[Member, ...]:
        return tuple(Member(site["name"], bytes.fromhex(site["key"]), site.get("size")) for site in self["sites"])

    @cached_property
    def coordinator(self) -> bytes:
        return bytes.fromhex(self["coordinator"])

    @cached_property
    def largest_message(self) -> int:
        """In bytes, either way."""
        return _BYTES_A_WEIGHT * self["weights"] + _BYTES_A_SITE * len(self.sites) + _BYTES_BESIDE

    @property
    def guarantee(self) -> Guarantee:
        """Of training and evaluation together, worked out afresh. This runs a task file."""
        from hushgrad.deployment.agreement import Agreement

        return Agreement(self).guarantee

    def check_code(self) -> None:
        """Refuse to go on with other code than the manifest names."""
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
        training, evaluation, task = data["training"], data.get("evaluation"), data["task"]
        parts = [training, *([evaluation] if evaluation else [])]
        epsilon, delta = (float(decimal_sum([part[name] for part in parts])) for name in ("epsilon", "delta"))
        whom = "each site as a whole" if training["protect"] == "client" else f"each {data['unit']}"
        noise = sorted({min(data["noise"]["training"]), max(data["noise"]["training"])})
        shown = ("protect", "trust")
        trusting = training["trust"] == "distributed" and training.get("tolerate_corrupt") == 0
        table = _table_rows(task.pop("schema"), task.pop("target", None)) if "schema" in task else []
        rows = [
            ("Manifest", data["name"]),
            ("Hash", self.digest),
            ("Protects", whom),
            ("Trust", f"{training['trust']}: {fields.TRUSTS[training['trust']]}"),
            *[("", "THE BUDGET DOES NOT HOLD AGAINST ANY OTHER SITE, which knows its share of the noise")] * trusting,
            ("Budget", f"epsilon {epsilon:g}, delta {delta:g} in all"),
            ("Training", _listed({name: value for name, value in training.items() if name not in shown})),
            ("Noise", f"multiplier {' to '.join(f'{multiplier:.4g}' for multiplier in noise)}"),
            ("Evaluation", _listed(evaluation) if evaluation else "none"),
            ("Task", f"{_listed(task)}; {data['weights']:,} trained weights"),
            *table,
            ("Code", f"Hushgrad {data['code']['version']} {data['code']['hushgrad']}"),
            *(("", f"{name} {digest}") for name, digest in data["code"]["files"].items()),
            ("Coordinator", data["coordinator"]),
            *(
                (
                    "" if number else "Sites",
                    f"{site.key.hex()} {site.name}" + (f" ({site.size:,})" if site.size else ""),
                )
                for number, site in enumerate(self.sites)
            ),
        ]
        return "\n".join(f"{label:<13}{text}" for label, text in rows)


def read_draft(path: Place) -> dict[str, Any]:
    return _parsed(Path(path), tomllib.loads, "draft")


def _complete_schema(source: str | dict[str, Any], folder: Path) -> dict[str, Any]:
    from hushgrad.tasks.tables.schema import read_schema

    schema = read_schema(folder / source if isinstance(source, str) else source)
    if not schema.complete:
        raise SettingError(
            "Nobody in a federation holds all the data, so its schema must be complete: the target with its classes or "
            'range, every input with its categories or range, and "other_columns": "ignore".'
        )
    return schema.to_dict()


def code_hashes(task: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    files = {name: hashlib.sha256(_content(folder / name, "task file")).hexdigest() for name in fields.task_files(task)}
    return {"hushgrad": _installed_hash(), "files": files}


@cache
def _installed_hash() -> str:
    package = Path(__file__).parents[1]
    files = {
        file.relative_to(package).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in package.rglob("*.py")
    }
    return hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()


def _content(path: Path, kind: str) -> bytes:
    try:
        if path.stat().st_size > LARGEST_FILE or not path.is_file():
            raise DataError(f"The {kind} {str(path)!r} must be a regular file of at most {LARGEST_FILE:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read the {kind} {str(path)!r}: {error.strerror}.") from error


def _parsed(path: Path, parse: Callable[[str], Any], kind: str) -> Any:
    content = _content(path, kind)
    try:
        return parse(content.decode())
    except (ValueError, RecursionError) as error:
        form = "TOML" if kind == "draft" else "JSON"
        raise DataError(f"The {kind} {str(path)!r} is not {form} in UTF-8: {error}.") from error


def _plain(data: object) -> Any:
    try:
        return json.loads(_canonical(data))
    except (TypeError, ValueError, RecursionError) as error:
        raise SettingError(f"A manifest holds only texts, finite numbers, lists and tables: {error}.") from error


def _canonical(data: object) -> str:
    # Keys keep their order, since that of a schema's columns is the order of the model's inputs.
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def _table_rows(schema: Mapping[str, Any], target: str | None) -> list[tuple[str, str]]:
    """Which of its columns a site is asked to give. The schema has not been checked yet."""
    columns = schema["columns"] if isinstance(schema.get("columns"), list) else []
    names = [column.get("name") if isinstance(column, dict) else column for column in columns]
    values = {name: schema[name] for name in ("classes", "range") if name in schema}
    return [
        ("Predicts", _listed({"column": target or schema.get("target"), **values})),
        ("From", ", ".join(map(_quoted, names))),
    ]


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {_quoted(value)}" for name, value in values.items())


def _quoted(value: object) -> str:
    """As JSON, with escapes for whatever could steer a terminal."""
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in json.dumps(value, ensure_ascii=False))
