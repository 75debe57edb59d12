"""Random shapes, dtypes and axes for Hypothesis."""

from hypothesis import strategies as st

shapes = st.lists(st.sampled_from([3, 8, 1, 2, 5, 16]), min_size=1, max_size=4).map(tuple)
dtypes = st.sampled_from(["float32", "bfloat16"])


def draw_axis(data, shape):
    return data.draw(st.integers(-len(shape), len(shape) - 1))
