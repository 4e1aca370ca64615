"""A site's check of itself before a run."""

from dataclasses import asdict, dataclass
from typing import Any

from hushgrad.accounting.wording import counted, format_spend
from hushgrad.deployment.site import Site

_SIZE_SLACK = 0.1


@dataclass(frozen=True, kw_only=True)
class Preflight:
    """A site that is fit to join. The counts are exact, and are for its own operator.

    Attributes:
        epsilon, delta: what the run costs this site's data.
        ledger: its path, or None if the first round will make it.
        rounds_spent: above 0 if the site has joined this run before.
        round_seconds: how long its answer to a round takes, whatever its records.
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

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "notes": list(self.notes), "internal": ["size", "test_size", "notes"]}

    def __str__(self) -> str:
        declared = "" if self.declared_size is None else f" ({self.declared_size:,} declared)"
        held_out = "" if self.test_size is None else f", {self.test_size:,} held out"
        joined = f"; {counted(self.rounds_spent, 'round')} spent already" * bool(self.rounds_spent)
        rows = [
            ("Manifest", f"{self.manifest}: approved, within the policy, and for this code"),
            ("Data", f"{self.size:,} for training{declared}{held_out}. These counts are internal"),
            ("Cost", f"{format_spend(self.epsilon, self.delta)} for each {self.unit}"),
            ("Ledger", f"{self.ledger} has room{joined}" if self.ledger else "the first round makes it"),
            (
                "Answers",
                f"each round's is held back for {self.round_seconds:.3g} seconds, so that its time tells nothing",
            ),
            *(("Note", note) for note in self.notes),
        ]
        return "\n".join([f"{self.site} is ready. Nothing was spent.", *(f"{name:<10}{text}" for name, text in rows)])


def preflight(*arguments: Any, **options: Any) -> Preflight:
    """Make the `Site` with these arguments, which raises whatever it would refuse, and say what it found."""
    site = Site(*arguments, **options)
    account, size = site.account, len(site.population)
    declared = next(member.size for member in site.manifest.sites if member.name == site.name)
    notes = list(site.notes)
    if declared is not None and abs(size - declared) > _SIZE_SLACK * declared:
        notes.append(
            "The size is far from the declared one. The guarantee holds, but batches and this site's weight follow "
            "the declared size, which costs accuracy."
        )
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
        test_size=None if site.held_out is None else len(site.held_out if declared else site.held_out.records),
        notes=tuple(notes),
    )
