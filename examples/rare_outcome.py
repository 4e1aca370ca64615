"""Write a SYNTHETIC table of hospital visits, with several rows a patient and about 5% readmissions.

python examples/rare_outcome.py visits.csv
hushgrad train visits.csv --target readmitted --unit patient_id --epsilon 3
"""

import sys

import numpy as np
import polars as pl

WARDS = {"general": 0.0, "surgery": -0.4, "cardiology": 0.7, "oncology": 1.1, "maternity": -1.2}


def visits(rows=8000, seed=0):
    random = np.random.default_rng(seed)
    patient = np.repeat(np.arange(rows), 1 + random.poisson(2, rows))[:rows]

    def of_patient(values):
        return values[patient]

    age = of_patient(random.normal(58, 17, rows).clip(18, 99).round().astype(int))
    diabetic = of_patient(random.random(rows) < 0.25)
    ward = random.choice(list(WARDS), rows, p=[0.4, 0.25, 0.15, 0.1, 0.1])
    days = 1 + random.poisson(random.gamma(2, 1.5, rows))
    temperature = random.normal(37, 0.4, rows).round(1)
    creatinine = random.lognormal(0, 0.35, rows).round(2)
    risk = 0.04 * (age - 58) + 0.8 * diabetic + 0.14 * (days - 4) + 1.2 * (temperature - 37) + 1.5 * np.log(creatinine)
    risk += np.vectorize(WARDS.get)(ward) + of_patient(random.normal(0, 0.5, rows)) - 4
    return pl.DataFrame(
        {
            "patient_id": [f"P{seed}-{number:06}" for number in patient],
            "admitted": np.datetime64("2022-01-01") + random.integers(0, 730, rows),
            "age": age,
            "sex": of_patient(random.choice(["F", "M"], rows)),
            "diabetic": np.where(diabetic, "yes", "no"),
            "ward": ward,
            "days": days,
            "temperature": temperature,
            "creatinine": pl.Series(np.where(random.random(rows) < 0.15, np.nan, creatinine)).fill_nan(None),
            "note": [f"see letter {number:x}" for number in random.integers(0, 2**40, rows)],
            "readmitted": np.where(random.random(rows) < 1 / (1 + np.exp(-risk)), "yes", "no"),
        }
    )


if __name__ == "__main__":
    with open(sys.argv[1], "xb") as file:
        visits().write_csv(file)
