"""Speed targets, each measured as a ratio within one run.

The data folder holds `stroke_prepared.csv.gz`, `bank_prepared.csv.gz` and `mnist.npz`, as
`examples/utility_studies.py` describes them, and the ACSIncome file of `examples/paper_tabular.py`.
The tasks of `plan_tasks` also need the Adult, bank, stroke and diabetes readmission files. Unless a
module says otherwise, it compares processor time on one thread. With `--quick`, the baselines that
sample or retrain are timed on a tenth or a twentieth of the work, and scaled up.
"""
