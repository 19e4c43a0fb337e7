"""Write samples.csv for `ldpaudit verify`: what your client answers to a plan's test records."""

import csv

# The client that you ship, and not the fresh copy in exported/, which would always pass.
from client.plan import respond

QUESTION = "question"
"""The column of questions, if the plan asks. Add `_` if a private column has this name."""

with open("exported/inputs.csv", encoding="utf-8", newline="") as file:
    header, *rows = csv.reader(file)
# A no-break space stands before a name that a spreadsheet would take for a formula.
names = [name.removeprefix("\xa0") for name in header]
records = [dict(zip(names, row, strict=True)) for row in rows]

DRAWS = 2000 if QUESTION not in names else min(2000, 1 + 600_000 // len(records))
"""For each record. Where they are too few, `verify` says how many it needs. A plan that asks may
have thousands of records, with long questions, and needs fewer draws for each."""


def question_of(record: dict[str, str]) -> dict[str, str]:
    """The keyword argument that passes a row's question on. A fixed plan's client takes none."""
    return {"question": record[QUESTION]} if QUESTION in record else {}


# The samples cannot show whether a client keeps its answer, so that is tested here.
store: dict[str, str] = {}
asked = question_of(records[0])
first = respond(records[0], store, **asked)
if any(respond(record, store, **asked) != first for record in records * 10):
    raise SystemExit("The client draws again for one person. It must send its stored response.")

with open("samples.csv", "w", encoding="utf-8", newline="") as file:
    writer = csv.writer(file)
    writer.writerow([*header, *(f"response_{part}" for part in range(len(first)))])
    # An empty store stands for a new person, so each call draws afresh.
    writer.writerows(
        [*record.values(), *respond(record, {}, **question_of(record))]
        for record in records * DRAWS
    )
