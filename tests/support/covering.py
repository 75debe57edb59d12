"""Seeded samples of the tests' cases. A sample is a function from a case to the goals it meets."""

import zlib

from hypothesis import is_hypothesis_test


def is_long(item):
    return bool(item.get_closest_marker("long")) or is_hypothesis_test(item.function)


def covering(item):
    """Each test meets each value of each of its parameters, on each GPU backend that it has."""
    if item.get_closest_marker("every_case") or not hasattr(item, "callspec"):
        return {item.nodeid}
    test, values = item.function, {name: str(x) for name, x in item.callspec.params.items()}
    implementation, goals = values.get("implementation"), set()
    if item.get_closest_marker("costly"):
        return {(test, implementation), (test, zlib.crc32(item.name.encode()) % 3)}
    if row := item.callspec.params.get("row"):
        goals.add((item.module, row.name))
        if item.get_closest_marker("by_family"):
            values["row"] = row.family, row.backend
        if implementation == "xla":
            goals.add((test, values["row"], implementation))
    if implementation in ("cudnn", "native"):
        goals |= {(test, value, implementation) for value in values.items()}
    return goals | {(test, value) for value in values.items()}


def few(item):
    """A case of a fifth of the short tests, and all that need PyTorch, which CI has only here."""
    if "torch" in item.fixturenames:
        return {item.nodeid}
    if is_long(item):
        return set()
    is_drawn = zlib.crc32(item.originalname.encode()) % 5 == 0
    return {item.module, item.function} if is_drawn else {item.module}


def every(item):
    return {item.nodeid}


SAMPLES = {"all": every, "covering": covering, "few": few}


def draw(items, goals_of):
    """Meets every goal of `items` with few of them, taking first those that meet the most."""
    shuffled = sorted(items, key=lambda item: zlib.crc32(item.name.encode()))
    goals = {item: goals_of(item) for item in shuffled}
    drawn, met = set(), set()
    for gain in range(max(map(len, goals.values()), default=0), 0, -1):
        for item in shuffled:
            if len(goals[item] - met) >= gain:
                drawn.add(item)
                met |= goals[item]
    return drawn
