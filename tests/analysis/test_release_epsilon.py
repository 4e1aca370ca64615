"""`audit` and `instances` study a table's training steps, but state the epsilon of its whole release."""

import numpy as np
import polars as pl
import pytest

import hushgrad as hg

SETTINGS = {"epsilon": 4, "steps": 12, "insecure_seed": 0, "progress": False}


@pytest.fixture(scope="module")
def task():
    size = np.random.default_rng(0).normal(size=600)
    return hg.open_table(pl.DataFrame({"size": size, "large": size > 0}), target="large", unit="row", holdout=0)


def test_an_audit_states_the_releases_epsilon_and_has_no_section_that_does_not_apply(task):
    result = hg.audit(task, canaries=40, **SETTINGS)
    assert result.epsilon_claimed < 3.9 < result.epsilon_released <= 4
    assert f"epsilon {hg.accounting.format_epsilon(result.epsilon_released)}" in result.page().finding[0]
    page = result.page().to_html()
    assert [word for word in (" silo", "No result", "VOID") if word in page] == []


def test_instances_leads_with_the_one_guarantee_and_charges_everyone_the_other_queries(task):
    result = hg.instance_privacy(task, runs=1, compare=False, **SETTINGS)
    protocol = result.protocol
    assert protocol.epsilon < 3.9 < protocol.release_epsilon <= 4
    assert (result.everyone.epsilon < result.everyone.release_epsilon).all()
    assert result.everyone.release_epsilon.max() <= protocol.release_epsilon

    page = result.page()
    assert page.finding[0].startswith("Every example has the guarantee")
    assert hg.accounting.format_epsilon(protocol.epsilon) not in " ".join(page.finding)
    tables = [block for section in page.sections for block in section.blocks if hasattr(block, "columns")]
    assert not any(set(column) == {"100%"} for table in tables for column in zip(*table.rows, strict=True))
