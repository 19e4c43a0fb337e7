"""The way in to the tree kernels, which are loaded only for a model that has trees.

Exact class probabilities for trees, which are constant between their cut points.
"""

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.method import Method
from ldpaudit.inference.tracing import TracedModel
from ldpaudit.models.structure import Structure, TreeEnsemble


def trees(subject: Subject, structure: Structure | None) -> Method | None:
    if not (structure and isinstance(structure.members[0].scorer, TreeEnsemble)):
        return None
    # Importing numba takes half a second.
    from ldpaudit.inference.trees.tables import Trees

    return Trees(TracedModel(subject, structure))
