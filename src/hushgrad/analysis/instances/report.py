"""`InstancePrivacy`, and the first page of its report: who has more protection than the guarantee, and who does not."""

import json
from dataclasses import asdict, replace

from hushgrad.accounting.formatting import counted, format_epsilon
from hushgrad.aliases import JsonObject
from hushgrad.analysis.instances import appendix
from hushgrad.analysis.instances.appendix import SPREAD_COLUMNS, cumulative_chart, distribution, percent, spread_cells
from hushgrad.analysis.instances.results import GroupLeakage, InstanceResults, Spread
from hushgrad.report import Chart, Highlight, Page, Reference, Reportable, Section, Series, Table
from hushgrad.report.blocks import Block, Cell

# A mean or a percentile of fewer records is as good as their own figures.
_MIN_RECORDS = 10
_SHOWN_GROUPS = 20
# Groups differ noticeably once one's mean epsilon is this many times another's.
_NOTABLE_RATIO = 1.1


class InstancePrivacy(InstanceResults, Reportable):
    """The result of `hg.instance_privacy`. Print it, call `save_html`, or read its figures.

    They are as private as the records, and none is a guarantee.
    """

    def __repr__(self) -> str:
        # A repr ends up in logs, so it holds no figure.
        return "<InstancePrivacy: internal>"

    def __str__(self) -> str:
        """Return the report with only summaries of many records, and no ids, since printed text ends up in logs."""
        return self._printed_page().to_text()

    def _repr_html_(self) -> str:
        # A notebook keeps its output, and is passed around.
        return self._printed_page()._repr_html_()

    def _printed_page(self) -> Page:
        shown = _without_small_summaries(self)
        verdicts: list[list[Cell]] = [[index, each.verdict] for index, each in enumerate(self.deletions, 1)]
        parts = [Section("Deletion requests", [Table(["Request", "Verdict"], verdicts)])] if verdicts else []
        if shown.groups:
            parts.append(Section("Who has more, and who has least", [_groups_table(shown)]))
        if len(self.records) >= _MIN_RECORDS:
            # The charts show single records.
            training = appendix.training_section(shown)
            parts += [replace(training, blocks=training.blocks[:1]), *appendix.comparisons_sections(shown)]
        return replace(
            self.page(), finding=_finding(shown, _MIN_RECORDS), highlights=(), advice=_advice(shown), sections=parts
        )

    def summary(self) -> JsonObject:
        """Return the main figures of the printed text, as JSON can hold them. Those of too few records are None."""
        shown = _without_small_summaries(self)
        everyone = self.everyone
        wanted = "runs", "worst", "share", "correct", "wrong"
        leakage = {way: {name: getattr(each, name) for name in wanted} for way, each in shown.leakage.items()}
        along = {
            "kind": everyone.kind,
            "delta": everyone.delta,
            "epsilon": Spread.of(everyone.epsilon),
            "release_epsilon": Spread.of(everyone.release_epsilon),
        }
        data = {
            "finding": _finding(shown, _MIN_RECORDS),
            "protocol": self.protocol,
            "leakage": leakage if len(self.records) >= _MIN_RECORDS else None,
            "everyone": along if self.protocol.size >= _MIN_RECORDS else None,
            "deletions": [{"request": index, "verdict": each.verdict} for index, each in enumerate(self.deletions, 1)],
        }
        return {**json.loads(json.dumps(data, default=asdict)), "internal": list(data)}

    def to_dict(self) -> JsonObject:
        """Return every figure, with the records' ids, as JSON can hold them."""
        data = json.loads(json.dumps({"finding": _finding(self), **asdict(self)}, default=lambda array: array.tolist()))
        return {**data, "internal": list(data)}

    def page(self) -> Page:
        """Return the whole report, which names records."""
        protocol = self.protocol
        spread = Spread.of(self.everyone.release_epsilon)
        kind = "epsilon in one run" if self.everyone.kind == "bound" else "estimated, in one run"
        return Page(
            title="Who has more protection than the guarantee",
            subtitle=f"{counted(protocol.size, protocol.unit)}, {counted(protocol.steps, 'step')}, {protocol.clip}, "
            f"noise multiplier {protocol.noise_multiplier:.3g}",
            internal=True,
            finding=_finding(self),
            highlights=[
                Highlight("Everyone is guaranteed", format_epsilon(protocol.release_epsilon), "epsilon; less is safer"),
                Highlight("The median record", _shown(self, spread.median), kind),
                Highlight("The best protected tenth", _shown(self, spread.best_tenth), kind),
                Highlight("Have more protection", percent(_fraction_with_more(self)), "of the records"),
            ],
            advice=_advice(self),
            sections=[
                *_deletions_sections(self),
                _who_section(self),
                appendix.method_section(self),
                appendix.path_section(self),
                appendix.training_section(self),
                *appendix.comparisons_sections(self),
                appendix.one_step_section(self),
                appendix.update_rules_section(self),
            ],
        )


def _without_small_summaries(results: InstanceResults) -> InstanceResults:
    """Return `results` without the summaries of few records.

    One small part takes the others with it, since the whole less those would give it away.
    """
    correct = results.classified_correctly
    leakage = results.leakage
    if correct is not None and any(0 < side.sum() < _MIN_RECORDS for side in (correct, ~correct)):
        leakage = {direction: replace(each, correct=None, wrong=None) for direction, each in leakage.items()}
    # The names of the user's own groups may be ids.
    classes = results.group_kind == "class" and all(group.units >= _MIN_RECORDS for group in results.groups)
    everyone = (
        results.everyone if len(results.records) >= _MIN_RECORDS else replace(results.everyone, largest_error=None)
    )
    return replace(results, leakage=leakage, everyone=everyone, groups=results.groups if classes else ())


def _fraction_with_more(results: InstanceResults) -> float:
    """Return the fraction of the records whose own epsilon is below the guarantee's."""
    return float((results.everyone.release_epsilon < results.protocol.release_epsilon).mean())


def _shown(results: InstanceResults, epsilon: float) -> str:
    """Return a record's epsilon as text. Rounding must not lift it above the guarantee's."""
    return min(f"{epsilon:.3g}", format_epsilon(results.protocol.release_epsilon), key=float)


def _finding(results: InstanceResults, min_records: int = 1) -> list[str]:
    """Return the opening paragraphs. They quote no figure of fewer than `min_records` studied records, or units."""
    protocol = results.protocol
    found = [
        f"Every {protocol.unit} has the guarantee: epsilon {format_epsilon(protocol.release_epsilon)} at delta "
        f"{protocol.delta:.3g}. Nothing in this report weakens it. The report shows who has more protection than that."
    ]
    if protocol.size >= min_records:
        found += [_who_has_more(results), _who_has_least(results, min_records)]
    if min(protocol.size, len(results.records)) < min_records:
        found.append(f"Figures of fewer than {min_records} records are not printed. They are in the whole report.")
    if protocol.measured_steps < protocol.steps:
        rest = "interpolated" if protocol.interpolated else "charged in full"
        found.append(f"The studied records were measured at {protocol.measured_steps:,} steps. The rest are {rest}.")
    if results.deletions:
        within = sum(each.verdict == "within" for each in results.deletions)
        found.append(
            f"Deletion requests: {within} within epsilon {results.deletions[0].tolerance:g} of training without the "
            f"record, and {len(results.deletions) - within} not established."
        )
    return found


def _who_has_more(results: InstanceResults) -> str:
    more = _fraction_with_more(results)
    if not more:
        return "Who has more: nobody, as far as one run can show. The model went on learning from every record."
    spread = Spread.of(results.everyone.release_epsilon)
    text = (
        f"Who has more: {percent(more)} of the records. The model soon fits them, and after that they hardly move it."
    )
    if more > 0.1:
        text += f" In one run, a tenth of all records had an epsilon of {_shown(results, spread.best_tenth)} or less"
        text += f", and half had {_shown(results, spread.median)} or less." if more > 0.5 else "."
    if results.protocol.release_epsilon > results.protocol.epsilon:
        text += " Part of that is the cost of the run's other noised queries, which is the same for everyone."
    return text


def _who_has_least(results: InstanceResults, min_records: int) -> str:
    rest = 1 - _fraction_with_more(results)
    text = "Who has least: the records that the model finds hardest, such as unusual or mislabelled ones."
    if rest:
        text = (
            f"Who has least: for {percent(rest)}, nothing beyond the guarantee could be shown. The model keeps "
            "learning from them, as it does from unusual, borderline or mislabelled records."
        )
    add = results.leakage["add"]
    if add.correct and add.wrong and len(results.records) >= min_records:
        text += (
            f" In training, a record that ends up misclassified uses {add.wrong.mean:.0%} of what the guarantee allows "
            f"on average, and any other {add.correct.mean:.0%}."
        )
    unequal = _unequal_groups(results)
    if unequal:
        least, most = unequal
        text += (
            f" The {results.group_kind} {least.name!r} has a mean epsilon of "
            f"{_shown(results, least.release_epsilon.mean)}, against {_shown(results, most.release_epsilon.mean)} for "
            f"{most.name!r}."
        )
    return text


def _unequal_groups(results: InstanceResults) -> tuple[GroupLeakage, GroupLeakage] | None:
    """Return the least and the best protected of the groups that are not tiny, if they differ noticeably."""
    groups = [group for group in _least_protected_first(results) if group.units >= _MIN_RECORDS]
    if groups and groups[0].release_epsilon.mean > _NOTABLE_RATIO * groups[-1].release_epsilon.mean:
        return groups[0], groups[-1]
    return None


def _least_protected_first(results: InstanceResults) -> list[GroupLeakage]:
    return sorted(results.groups, key=lambda group: (-group.release_epsilon.mean, -group.share.mean))


def _advice(results: InstanceResults) -> list[str]:
    epsilon = format_epsilon(results.protocol.release_epsilon)
    advice = [
        f"If epsilon {epsilon} is acceptable for the people who are protected least, nothing needs doing. If it is "
        "not, lower epsilon: nothing else strengthens what they are promised."
    ]
    if _unequal_groups(results):
        advice.append(
            f"A {results.group_kind} with less protection is often served worse too. A study compares their accuracy."
        )
    return [
        *advice,
        "Do not drop the least protected records. That choice would depend on the data, outside the guarantee.",
        "Promise only the guarantee. A record's own figure holds for this data and one run, and publishing it leaks.",
    ]


def _who_section(results: InstanceResults) -> Section:
    guarantee = results.protocol.release_epsilon
    epsilons = distribution("Epsilon", results.everyone.release_epsilon)
    blocks: list[Block] = [
        cumulative_chart("Each record's epsilon", [epsilons], "Epsilon", Reference("Guarantee", x=guarantee), log=False)
    ]
    if results.groups:
        shown = _least_protected_first(results)[:_SHOWN_GROUPS]
        bars = Series("Mean", [group.name for group in shown], [group.release_epsilon.mean for group in shown])
        chart = Chart(
            f"Mean epsilon by {results.group_kind}",
            [bars],
            kind="bars",
            references=[Reference("Guarantee", y=guarantee)],
            note=f"The {_SHOWN_GROUPS} least protected." if len(results.groups) > _SHOWN_GROUPS else "",
        )
        blocks += [chart, _groups_table(results)]
    return Section("Who has more, and who has least", [*blocks, _least_protected_records(results)])


def _groups_table(results: InstanceResults) -> Table:
    # A group's worst tenth is nearly always at the guarantee.
    rows = [
        [group.name, group.units, *spread_cells(group.release_epsilon, lambda each: _shown(results, each))[:-1]]
        for group in _least_protected_first(results)
    ]
    columns = [results.group_kind.title(), "Records", *SPREAD_COLUMNS[:-1]]
    return Table(columns, rows, title=f"Epsilon by {results.group_kind}")


def _least_protected_records(results: InstanceResults) -> str:
    found = results.everyone
    unit = results.protocol.unit
    ids = ", ".join(map(str, found.ids[found.most_exposed].tolist()))
    text = f"The {'rows' if unit == 'example' else f'ids of {unit!r}'} that moved the model most: {ids}."
    tied = int((found.share > 1 - 1e-9).sum())
    if tied > len(found.most_exposed):
        text += f" They are the first of {tied:,} that tie, as they were clipped at every measured step."
    return f"{text} They have the guarantee like all the others."


def _deletions_sections(results: InstanceResults) -> list[Section]:
    if not results.deletions:
        return []
    protocol = results.protocol
    rows: list[list[Cell]] = [
        [str(d.id), *d.estimate.values(), *map(format_epsilon, d.limit.values()), d.verdict] for d in results.deletions
    ]
    columns = ["Record", "Estimate, add", "Estimate, remove", "Limit, add", "Limit, remove", "Verdict"]
    note = (
        f"Epsilon at delta {protocol.delta:.3g} between training on all the data and training without that one record. "
        f'"Within" needs both upper limits, which hold together at {protocol.confidence:.0%} confidence, to be at most '
        f'{results.deletions[0].tolerance:g}. An estimate never decides, and "not established" does not mean far.'
    )
    return [Section("Deletion requests", [Table(columns, rows, note=note)])]
