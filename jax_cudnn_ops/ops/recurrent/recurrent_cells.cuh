// One step of one unit. The forward pass saves the step's slopes, so the backward pass is a few
// products, and needs none of the values that made them.
#include "ops/recurrent/recurrent.cuh"

constexpr int kSlopes = kCell == Cell::kLstm ? 6 : kCell == Cell::kGru ? 5 : 1;
using Slopes = Vector<T, kSlopes>;

// Only an LSTM has `c`.
struct State {
  Wide h, c;
};

Wide Tanh(Wide x) { return sizeof(T) == 8 || (sizeof(T) == 4 && kExact) ? tanh(x) : CoarseTanh(x); }

bool IsClipped(Wide c) { return kClip > 0 && fabs(c) > Wide(kClip); }
Wide Clipped(Wide c) { return IsClipped(c) ? copysign(Wide(kClip), c) : c; }

// The part of the state that a step keeps is multiplied over many steps, and 16 bits would round
// 0.999 to 1. So it is saved as its distance from 0 or 1, and the sign says which.
Wide EncodeKept(Wide kept) { return kept < Wide(0.5) ? kept : -(1 - kept); }
Wide DecodeKept(Wide code) { return copysign(Wide(1), code) < 0 ? 1 + code : code; }

// `from_x` and `from_h` hold each gate's two products, with their biases.
template <int gates, int count>
State StepForward(State old, const Wide (&from_x)[gates], const Wide (&from_h)[gates],
                  Vector<T, count>& slopes) {
  const auto gate = [&](int i) { return from_x[i] + from_h[i]; };
  if constexpr (gates == 4) {
    const Wide i = Sigmoid(gate(0)), f = Sigmoid(gate(1)), g = Tanh(gate(2)), o = Sigmoid(gate(3));
    const Wide c = f * Clipped(old.c) + i * g, t = Tanh(Clipped(c));
    const Wide values[count] = {
        g * i * (1 - i), Clipped(old.c) * f * (1 - f),       i * (1 - g * g),
        t * o * (1 - o), IsClipped(c) ? 0 : o * (1 - t * t), EncodeKept(IsClipped(old.c) ? 0 : f)};
    slopes = Pack<T>(values);
    return {o * t, c};
  } else if constexpr (gates == 3) {
    const Wide r = Sigmoid(gate(0)), z = Sigmoid(gate(1)), n = Tanh(from_x[2] + r * from_h[2]);
    const Wide of_n = (1 - z) * (1 - n * n);
    const Wide values[count] = {of_n * from_h[2] * r * (1 - r), (old.h - n) * z * (1 - z), of_n,
                                of_n * r, EncodeKept(z)};
    slopes = Pack<T>(values);
    return {(1 - z) * n + z * old.h, 0};
  } else {
    const Wide h = kCell == Cell::kTanh ? Tanh(gate(0)) : gate(0) < 0 ? 0 : gate(0);
    const Wide values[count] = {kCell == Cell::kTanh ? 1 - h * h : Wide(h > 0)};
    slopes = Pack<T>(values);
    return {h, 0};
  }
}

// Takes the gradient of the new state. Gives those of the gates' two products, and returns that of
// the old state, less what passes through `w_hh`.
template <int gates>
State StepBackward(State d, const Slopes& slopes, Wide (&d_from_x)[gates],
                   Wide (&d_from_h)[gates]) {
  const auto slope = [&](int i) { return Widen(slopes[i]); };
  if constexpr (gates == 4) {
    const Wide d_c = d.c + d.h * slope(4);
    for (int i = 0; i < 4; ++i) d_from_x[i] = d_from_h[i] = (i < 3 ? d_c : d.h) * slope(i);
    return {0, d_c * DecodeKept(slope(5))};
  } else if constexpr (gates == 3) {
    for (int i = 0; i < 3; ++i) d_from_x[i] = d_from_h[i] = d.h * slope(i);
    d_from_h[2] = d.h * slope(3);
    return {d.h * DecodeKept(slope(4)), 0};
  } else {
    d_from_x[0] = d_from_h[0] = d.h * slope(0);
    return {0, 0};
  }
}
