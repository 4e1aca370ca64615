"""A study's results, with their report."""

from dataclasses import fields
from typing import Any

from hushgrad.accounting.wording import counted
from hushgrad.analysis.error_split import least
from hushgrad.analysis.experiments.output import plain_data
from hushgrad.analysis.study import sections
from hushgrad.analysis.study.advice import advice
from hushgrad.analysis.study.course_section import along_training
from hushgrad.analysis.study.findings import finding
from hushgrad.analysis.study.results import Results
from hushgrad.report import Page, Reportable


class Study(Results, Reportable):
    """Print it, `save_html` it, or read its figures. No guarantee covers any of it."""

    def __repr__(self) -> str:
        return f"<Study: {finding(self)[0]}>"

    def to_dict(self) -> dict[str, Any]:
        data = {
            "finding": finding(self),
            "advice": advice(self),
            **{field.name: plain_data(getattr(self, field.name)) for field in fields(self)},
            "best_clip": least(self.errors).clip if self.errors else None,
            "planned_guarantee": self.planned_guarantee.to_dict(),
        }
        return {**data, "internal": list(data)}

    def page(self) -> Page:
        protocol = self.protocol
        return Page(
            title="Where the loss came from" if self.measure == "loss" else f"Where the {self.judged_by.name} went",
            subtitle=f"{counted(protocol.size, protocol.unit)}, {counted(protocol.steps, protocol.step)}, "
            f"{protocol.clip}, noise multiplier {protocol.noise_multiplier:.3g}, "
            f"{counted(len(protocol.seeds), 'seed')}",
            internal=True,
            finding=finding(self),
            highlights=sections.highlights(self),
            advice=advice(self),
            sections=[
                sections.arms(self),
                *sections.groups(self),
                *sections.comparisons(self),
                *along_training(self),
                *sections.groups_in_full(self),
                sections.guarantee(self),
                sections.protocol(self),
            ],
        )
