"""Which of a group's free members make up its next formation, and in what order."""

import math
from typing import Any

Member = dict[str, Any]  # as it describes itself in the roster


def line_up(free: list[Member], size: int, tensor: int) -> list[Member] | None:
    """Members with exactly `size` ranks between them. Those earlier in `free` are preferred."""
    found: dict[tuple[int, str], list[Member]] = {(0, ""): []}  # one for each count of ranks and set of pins
    for member in free:
        for (ranks, pins), chosen in list(found.items()):
            key = (
                ranks + member["ranks"],
                pins + (f"{member['pin']}{member['ranks']}" if member["pin"] else ""),
            )
            if key[0] == size and (order := _in_order([*chosen, member], tensor)):
                return order
            if key[0] < size and len(found) < 10_000:
                found.setdefault(key, [*chosen, member])
    return None


def _in_order(members: list[Member], tensor: int) -> list[Member] | None:
    """Pinned members by their layers, with the others in the gaps. None if the pins cannot all hold."""
    loose, order, reached = [one for one in members if not one["pin"]], [], 0
    for member in sorted((one for one in members if one["pin"]), key=lambda one: one["pin"]):
        begin, end = member["pin"]
        mid_stage = sum(one["ranks"] for one in order) % tensor
        if begin < reached and not (mid_stage and order[-1]["pin"] == member["pin"]):
            return None
        while begin > reached and (
            not order or order[-1]["pin"] or sum(one["ranks"] for one in order) % tensor
        ):
            if not loose:
                return None
            order.append(loose.pop(0))
        order.append(member)
        reached = math.inf if end == -1 else end
    if reached == math.inf and loose:  # nothing can follow the model's end
        gap = next((at for at, one in enumerate(order) if not one["pin"]), None)
        return None if gap is None else [*order[: gap + 1], *loose, *order[gap + 1 :]]
    return order + loose
