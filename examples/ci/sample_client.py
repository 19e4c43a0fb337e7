"""Write samples.csv for `ldpaudit verify`: what your client answers to a plan's test records."""

import csv

# The client that you ship, and not the fresh copy in exported/, which would always pass.
from client.plan import respond

DRAWS = 2000
"""For each record. Where they are too few, `verify` says how many it needs."""

with open("exported/inputs.csv", encoding="utf-8", newline="") as file:
    header, *rows = csv.reader(file)
# A no-break space stands before a name that a spreadsheet would take for a formula.
names = [name.removeprefix("\xa0") for name in header]
records = [dict(zip(names, row, strict=True)) for row in rows]

# The samples cannot show whether a client keeps its answer, so that is tested here.
store: dict[str, str] = {}
first = respond(records[0], store)
if any(respond(record, store) != first for record in records * 10):
    raise SystemExit("The client draws again for one person. It must send its stored response.")

with open("samples.csv", "w", encoding="utf-8", newline="") as file:
    writer = csv.writer(file)
    writer.writerow([*header, *(f"response_{part}" for part in range(len(first)))])
    # An empty store stands for a new person, so each call draws afresh.
    writer.writerows([*record.values(), *respond(record, {})] for record in records * DRAWS)
