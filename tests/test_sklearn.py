import pickle

import numpy as np
import pytest
from rare_outcome import visits
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import hushgrad as hg
from hushgrad.sklearn import PrivateClassifier, PrivateRegressor

# The checks fit on a few dozen rows and compare refits, which takes a huge epsilon and a seed.
CHECKED = [PrivateClassifier(200, epochs=1.5, insecure_seed=0), PrivateRegressor(200, epochs=4, insecure_seed=0)]
QUICK = {"epsilon": 4, "epochs": 4, "insecure_seed": 0}


@pytest.mark.usefixtures("unvetted")
@parametrize_with_checks(CHECKED)
def test_scikit_learns_checks_pass(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def frame():
    import pandas

    return pandas.DataFrame(visits(6000).to_dict(as_series=False))


def test_a_frame_with_units_gives_labels_as_they_were_spelt_and_keeps_no_row(frame):
    x, y = frame.drop(columns="readmitted"), frame["readmitted"].map({"no": "Stayed home", "yes": "Came back"})
    y[0] = "STAYED HOME"
    fitted = PrivateClassifier(**QUICK).fit(x, y, units="patient_id")
    assert (fitted.classes_.tolist(), fitted.positive_class_) == (["Came back", "Stayed home"], "Came back")
    chances = fitted.predict_proba(x)[:, 0]
    assert roc_auc_score(y == "Came back", chances) > 0.72
    assert np.array_equal(fitted.predict(x) == "Came back", chances > fitted.threshold_)
    assert (fitted.guarantee_.unit, fitted.guarantee_.dataset_size) == ("patient_id", x["patient_id"].nunique())
    assert not any(text in pickle.dumps(fitted) for text in (b"STAYED", b"see letter", b"P0-000"))


def test_every_fit_is_charged(frame, tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=5, delta=1e-4, unit="user")
    x, y, ids = frame[["age", "days"]].to_numpy(), frame["temperature"], frame["patient_id"].to_numpy()
    estimator = PrivateRegressor(2, epochs=1, ledger=ledger)
    assert np.isfinite(cross_val_score(estimator, x, y, cv=2, params={"units": ids}, error_score="raise")).all()
    assert len(ledger.entries) == 2
    with pytest.raises(hg.BudgetExceeded):
        clone(estimator).set_params(epsilon=4.9).fit(x, y, units=ids)


def test_epsilon_has_no_default():
    with pytest.raises(hg.SettingError, match="Give epsilon"):
        PrivateClassifier().fit(np.eye(3), [0, 1, 0])


def test_one_odd_value_in_a_list_does_not_retype_the_others():
    rows = [[bool(place % 2), place / 7] for place in range(1500)]
    labels = [int(flag) for flag, _ in rows]
    fitted = PrivateClassifier(8, epochs=0.5, insecure_seed=0).fit(rows, labels)
    assert fitted.predict_proba([*rows[:2], [True, "unknown"]])[:2] == pytest.approx(fitted.predict_proba(rows[:2]))
    for odd in ("unknown", 1.0, True):
        with pytest.raises(hg.DataError, match="one type"):
            fitted.fit(rows, [*labels[1:], odd])
