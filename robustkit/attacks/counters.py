"""The counters of a `Target`. Their field names are stored in an evaluation's progress files."""

from dataclasses import dataclass


@dataclass
class PassCounts:
    """Forward and backward passes, counted per image."""

    forward: int = 0
    backward: int = 0


@dataclass
class AttackDiagnostics:
    """Image counts that attacks record for the evaluation's checks."""

    broken_late: int = 0
    """Images first misclassified in an attack's final steps. A high count indicates that it has not converged."""
    queried: int = 0
    """Images that withstood a gradient attack and were then attacked by queries."""
    queries_won: int = 0
    """Queried images on which the query attack reached a higher margin than the gradient attack."""
    inner_network_images: int = 0
    """Images that withstood the model's own gradient and were then attacked through its inner network."""
    inner_network_successes: int = 0
    """Those of them that this attack misclassified."""
