import pytest
from jax import lax
from support.bodies import BODIES, check

import jax_cudnn_ops as jco


@pytest.mark.every_case
@pytest.mark.parametrize("name", BODIES)
def test_a_body_matches_lax_scan(name, native):
    (ours, inputs), (plain, _) = (BODIES[name](scan) for scan in (jco.scan, lax.scan))
    check(ours, plain, inputs)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("name", "sizes", "count"),
    [
        ("selective", dict(steps=16), 2),
        ("selective", dict(steps=17, size=40), 4),
        ("exponential_gates", dict(size=100, steps=3), 2),
        ("two_stages", dict(size=100, steps=3), 2),
    ],
    ids=str,
)
def test_other_sizes(name, sizes, count, native):
    (ours, inputs), (plain, _) = (BODIES[name](scan, **sizes) for scan in (jco.scan, lax.scan))
    check(ours, plain, inputs, count=count)


@pytest.mark.cpu
def test_grid(native, attach):
    attach(compute_capability=8.0, multiprocessors=8)
    (ours, inputs), (plain, _) = (
        BODIES["exponential_gates"](scan, 120, 3, 19) for scan in (jco.scan, lax.scan)
    )
    check(ours, plain, inputs)
