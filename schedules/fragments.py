"""What forward leaves for backward: fragments, and the keys and values of cut documents.

    forward packs    |  0   |  1   |  2   |
    backward packs   |    0    |    1     |
    fragments        | 0.0  |1.0|1.1| 2.1 |

The executor and the simulator both read these definitions, so they agree on what is held and when.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from schedules.plan import ReplicaPlan, Slice


def cut_documents(replica: ReplicaPlan) -> set[int]:
    """Documents that take several packs in either pass. Their K and V live in a buffer of their own."""
    cut: set[int] = set()
    for packs in (replica.forward, replica.backward):
        counts = Counter(document for pack in packs for document in {piece.document for piece in pack.slices})
        cut.update(document for document, count in counts.items() if count > 1)
    return cut


def fragments(replica: ReplicaPlan) -> dict[tuple[int, int], list[Slice]]:
    """The tokens that each (forward pack, backward pack) have in common, for the pairs that have any."""
    backward: dict[int, list[tuple[int, Slice]]] = defaultdict(list)
    for index, pack in enumerate(replica.backward):
        for piece in pack.slices:
            backward[piece.document].append((index, piece))
    overlaps: dict[tuple[int, int], list[Slice]] = defaultdict(list)
    for forward_index, pack in enumerate(replica.forward):
        for document, start, stop in pack.slices:
            for index, other in backward[document]:
                if other.start < stop and start < other.stop:
                    overlaps[forward_index, index].append(
                        Slice(document, max(start, other.start), min(stop, other.stop))
                    )
    return dict(overlaps)
