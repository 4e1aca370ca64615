"""A site's check of itself before a run."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from hushgrad.accounting import Ledger
from hushgrad.accounting.formatting import counted, format_spend
from hushgrad.aliases import FilePath, JsonObject
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.policy import Policy
from hushgrad.deployment.site import Site
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.task import Task

# A site is told if its size differs from the declared one by more than this fraction.
_SIZE_SLACK = 0.1


@dataclass(frozen=True, kw_only=True)
class Preflight:
    """What a site found when it checked itself. The counts are exact, and are for its own operator.

    Attributes:
        site: Its name in the manifest.
        manifest: The manifest's hash.
        unit: What the guarantee protects.
        epsilon: What training and evaluation together cost this site's data.
        delta: The delta of the two together.
        ledger: The ledger's path, or None if the first round will make it.
        rounds_spent: Above 0 if the site has joined this run before.
        round_seconds: How long its answer to a round takes, whatever its records.
        declared_size: Its size in the manifest, or None if it is protected as a whole.
        size: The true number of its units for training, or of its rows if it is protected as a whole. Internal.
        test_size: The same for its held-out data, or None if the manifest has no evaluation. Internal.
        notes: What to look at before joining, such as values that the schema spells otherwise. Internal.
        problems: Those of the notes that say that a column looks wrong. With any, the site is not `ready`. Internal.
        ledger_statement: How much of the ledger the run takes, in words.
    """

    site: str
    manifest: str
    unit: str
    epsilon: float
    delta: float
    ledger: str | None
    rounds_spent: int
    round_seconds: float
    declared_size: int | None
    size: int
    test_size: int | None
    notes: tuple[str, ...]
    problems: tuple[str, ...]
    ledger_statement: str

    @property
    def ready(self) -> bool:
        """Whether every column looks as the manifest expects."""
        return not self.problems

    def to_dict(self) -> JsonObject:
        """Return the findings as plain data, as `--json` prints them."""
        lists = {"notes": list(self.notes), "problems": list(self.problems)}
        return {**asdict(self), **lists, "ready": self.ready, "internal": ["size", "test_size", *lists, "ready"]}

    def __str__(self) -> str:
        declared = "" if self.declared_size is None else f" ({self.declared_size:,} declared)"
        held_out = "" if self.test_size is None else f", {self.test_size:,} held out"
        joined = f" It has spent {counted(self.rounds_spent, 'round')}." if self.rounds_spent else ""
        rows = [
            ("Manifest", f"{self.manifest}: approved, within the policy, and for this code"),
            ("Data", f"{self.size:,} for training{declared}{held_out}. These counts are internal"),
            ("Cost", f"{format_spend(self.epsilon, self.delta)} for each {self.unit}"),
            ("Ledger", self.ledger_statement + joined),
            (
                "Answers",
                f"each round's is held back for {self.round_seconds:.3g} seconds, so that its time tells nothing",
            ),
            *(("PROBLEM" if note in self.problems else "Note", note) for note in self.notes),
        ]
        verdict = f"{self.site} is {'ready' if self.ready else 'NOT READY'}. Nothing was spent."
        return "\n".join([verdict, *(f"{name:<10}{text}" for name, text in rows)])


def preflight(
    manifest: Manifest,
    folder: FilePath,
    data: FilePath | Task,
    *,
    approve: str,
    policy: Policy,
    test: FilePath | None = None,
    ledger: Ledger | FilePath | None = None,
    format: TableFormat | None = None,
    mapping: FilePath | None = None,
    device: str | None = None,
    report: Callable[[str], None] | None = None,
) -> Preflight:
    """Check that a `Site` with these arguments could join, and say what it found. Nothing is spent.

    Args:
        manifest: The federation's manifest.
        folder: The site's own folder, with its key.
        data: The path of its training data, or a `Task` that holds both training and held-out data.
        approve: The hash of the manifest, as this site's people have read it.
        policy: What this site accepts of one run.
        test: The path of its held-out data.
        ledger: A ledger or its path. By default `ledger.json` in `folder`.
        format: How this site's table was saved.
        mapping: A TOML file that maps its tables' column names, codes and units to the consortium's.
        device: Where to train. By default the CPU.
        report: A function that is given each line of the site's log.

    Returns:
        The findings. Print them for a summary.

    Raises:
        HushgradError: Whatever `Site` would raise.
    """
    site = Site(
        manifest,
        folder,
        data,
        approve=approve,
        policy=policy,
        test=test,
        ledger=ledger,
        format=format,
        mapping=mapping,
        device=device,
        report=report,
    )
    return findings(site)


def findings(site: Site) -> Preflight:
    """Return what `preflight` does, for a `site` that has been made already."""
    account = site.account
    size = len(site.population)
    declared = next(member.size for member in site.manifest.sites if member.name == site.name)
    notes = list(site.notes)
    if declared is not None and abs(size - declared) > _SIZE_SLACK * declared:
        notes.append(
            "The size is far from the declared one. The guarantee holds, but batches and this site's weight follow "
            "the declared size, which costs accuracy."
        )
    test_size = None
    if site.held_out is not None:
        test_size = len(site.held_out.records if declared is None else site.held_out)
    return Preflight(
        site=site.name,
        manifest=site.manifest.digest,
        unit=account.cost.unit,
        epsilon=account.cost.epsilon,
        delta=account.cost.delta,
        ledger=None if account.ledger is None else str(account.ledger.path),
        rounds_spent=account.rounds_spent,
        round_seconds=site.answer_times.round,
        declared_size=declared,
        size=size,
        test_size=test_size,
        notes=tuple(notes),
        problems=site.problems,
        ledger_statement=account.statement,
    )
