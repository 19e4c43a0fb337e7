"""The way in to the analysis of networks.

Networks of linear layers and piecewise-linear activations.
"""

from ldpaudit.attach.subject import Subject
from ldpaudit.inference.method import Method
from ldpaudit.inference.tracing import TracedModel
from ldpaudit.models.structure import Network, Structure


def networks(subject: Subject, structure: Structure | None) -> Method | None:
    if not (structure and isinstance(network := structure.members[0].scorer, Network)):
        return None
    return by_pieces(TracedModel(subject, structure), network, "network")


def by_pieces(traced: TracedModel, network: Network, name: str) -> Method:
    # Importing numba takes half a second.
    from ldpaudit.inference.networks.probabilities import PiecewiseLinear

    return PiecewiseLinear(traced, network, name)
