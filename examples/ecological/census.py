"""Write a simulated census and two votes, with the truth about subgroups that real data lack.

People vote for the library by their own age and degree. They vote for the stadium by how educated
their district is, whatever their own education.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

DISTRICTS, RECORDS = 120, 150


def simulate_people(rng: np.random.Generator) -> pd.DataFrame:
    """Return weighted census records, with each one's chance of voting for either measure."""
    district = np.repeat(np.arange(DISTRICTS), RECORDS)
    educated = rng.uniform(0.1, 0.9, DISTRICTS)[district]
    mood = rng.normal(0, 0.1, DISTRICTS)[district]
    age = rng.normal(rng.uniform(40, 55, DISTRICTS)[district], 14).clip(18, 95).round()
    degree = rng.random(len(district)) < educated
    return pd.DataFrame(
        {
            "district": [f"d{number:03}" for number in district],
            "age": age,
            "education": np.where(degree, "degree", "school"),
            "generation": np.where(age < 50, "younger", "older"),
            "weight": rng.integers(20, 60, len(district)),
            "library": expit(1.2 * degree - 0.6 + (age - 48) / 30 + mood),
            "stadium": expit(1.2 * educated - 0.6 + mood),
        }
    )


def vote_shares(records: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return each measure's share of the vote, for each group of records with the same `keys`."""
    groups = [records[key] for key in keys]
    votes = records[["library", "stadium"]].mul(records.weight, axis=0).groupby(groups).sum()
    return votes.div(records.weight.groupby(groups).sum(), axis=0).round(4)


if __name__ == "__main__":
    records = simulate_people(np.random.default_rng(0))
    records.drop(columns=["library", "stadium"]).to_csv("people.csv", index=False)
    vote_shares(records, ["district"]).to_csv("votes.csv")
    vote_shares(records, ["district", "education"]).to_csv("truth.csv")
