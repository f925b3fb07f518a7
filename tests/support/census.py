"""A made-up table with the columns of UCI Adult that the `interview` recipe names."""

import csv

KINDS = [
    ("Male", "Married", "Husband"),
    ("Female", "Married", "Wife"),
    ("Male", "Never-married", "Own-child"),
    ("Female", "Divorced", "Not-in-family"),
]


def census_rows():
    same = {"workclass": "Private", "education": "Masters", "occupation": "Sales", "native_country": "Peru"}
    return [
        same | {"age": str(age), "hours_per_week": "40", "sex": sex, "marital_status": status, "relationship": label}
        for age in range(20, 60)
        for sex, status, label in KINDS
    ]


def write_census(folder, rows=None, name="census.csv"):
    rows = rows or census_rows()
    with (folder / name).open("w") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return folder / name
