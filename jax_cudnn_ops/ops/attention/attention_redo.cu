// Checks each row of cuDNN's attention, and computes anew those that a hidden key has reached.
// cuDNN gives such a key the weight zero, which does not stop a NaN or an infinity.
//
// kLanes adjacent threads take one query of one head, with eight elements each. Where nothing is
// amiss they read that row of the result, and return.
#include "runtime/common.cuh"

// T, Bias; kBatch, kQueries, kKeys, kHeads, kKeyHeads, kSize, kLanes; kScale, kLeft, kRight;
// kHasLengths, kHasSums, kHasShares; kHasBias, kBatchStride, kHeadStride, kQueryStride (the
// bias's); kMaskingBias, kSkipped; kThreads
#include "constants"

constexpr int kWidth = 8;
using Part = Vector<T, kWidth>;

// This thread's query, and the keys from `first` to before `end` that it reaches.
struct Row {
  Row(Tensor<const int> query_lengths, Tensor<const int> key_lengths) {
    item = 1LL * blockIdx.x * kThreads + threadIdx.x;
    lane = TakeDigit<kLanes>(item);
    head = TakeDigit<kHeads>(item);
    query = TakeDigit<kQueries>(item);
    exists = item < kBatch;
    if (!exists || (kHasLengths && query >= query_lengths[item])) return;
    first = max(0LL, 1LL * query - kLeft);
    end = min(1LL * query + kRight + 1, 1LL * (kHasLengths ? key_lengths[item] : kKeys));
  }

  bool HasPart() const { return exists && lane * kWidth < kSize; }
  long long At() const {
    return ((item * kQueries + query) * kHeads + head) * kSize + lane * kWidth;
  }
  long long KeyAt(long long key) const {
    return ((item * kKeys + key) * kKeyHeads + head / (kHeads / kKeyHeads)) * kSize + lane * kWidth;
  }
  long long SumAt() const { return (item * kHeads + head) * kQueries + query; }
  long long BiasAt(long long key) const {
    return item * kBatchStride + 1LL * head * kHeadStride + 1LL * query * kQueryStride + key;
  }

  long long item, first = 0, end = 0;
  int lane, head, query;
  bool exists;
};

// The highest bias in a row's reach, and how many keys have it.
struct Top {
  void Add(float other, float others) {
    count = other > bias ? others : other == bias ? count + others : count;
    bias = max(bias, other);
  }

  float bias = -Infinity(), count = 0;
};

// All of the warp calls this and `Recompute`.
Top FindTop(const Row& row, bool is_wanted, Tensor<const Bias> bias) {
  Top top;
  for (long long key = row.first + row.lane; is_wanted && key < row.end; key += kLanes) {
    top.Add(kHasBias ? Widen(bias[row.BiasAt(key)]) : 0, 1);
  }
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, top.bias, distance);
    top.Add(other, __shfl_xor_sync(kAllLanes, top.count, distance));
  }
  return top;
}

// Returns the log of the softmax's sum. A row that sees no key averages those with its top bias.
float Recompute(const Row& row, bool is_wanted, float top, Tensor<const T> queries,
                Tensor<const T> keys, Tensor<const T> values, Tensor<const Bias> bias,
                float (&results)[kWidth]) {
  const bool sees_none = top < kMaskingBias;
  const Part query = row.HasPart() ? Load<kWidth>(queries + row.At()) : Part{};
  float largest = -3e38f, sum = 0;
  for (long long j = row.first; __any_sync(kAllLanes, is_wanted && j < row.end); ++j) {
    bool counts = is_wanted && j < row.end;
    const float added = kHasBias && counts ? Widen(bias[row.BiasAt(j)]) : 0;
    counts = counts && (sees_none ? added == top : !(added < kMaskingBias));
    const bool loads = counts && row.HasPart();
    const Part key = loads ? Load<kWidth>(keys + row.KeyAt(j)) : Part{};
    const Part value = loads ? Load<kWidth>(values + row.KeyAt(j)) : Part{};
    float product = 0;  // As in the reference, a value that is not finite spoils the whole row.
    for (int i = 0; i < kWidth; ++i)
      product += Widen(query[i]) * Widen(key[i]) + 0 * Widen(value[i]);
    product = SumOverLanes<kLanes>(product);
    if (!counts) continue;
    const float logit = sees_none ? 0 : product * float(kScale) + added, next = max(largest, logit);
    const float weight = expf(logit - next), before = sum * expf(largest - next);
    largest = next;
    sum = before + weight;
    for (int i = 0; i < kWidth; ++i) {  // A running mean cannot overflow.
      const float item = IsFinite(Widen(value[i])) ? Widen(value[i]) : 0;
      results[i] = results[i] * (before / sum) + item * (weight / sum);
    }
  }
  return largest + logf(sum);
}

// For the backward pass, a row that sees no key gets its top bias as its sum, and the weight of
// each key with that bias as its share. Other rows have the share 1, or 0 if they reach no key.
extern "C" __global__ void __launch_bounds__(kThreads)
    attention_redo(Tensor<const T> queries, Tensor<const T> keys, Tensor<const T> values,
                   Tensor<const Bias> bias, Tensor<const int> query_lengths,
                   Tensor<const int> key_lengths, Tensor<T> y, Tensor<float> sums,
                   Tensor<float> shares) {
  const Row row(query_lengths, key_lengths);
  const bool reaches = row.first < row.end;
  const Part found = reaches && row.HasPart() ? *reinterpret_cast<Part*>(y + row.At()) : Part{};
  float sum = !reaches ? kSkipped : kHasSums ? sums[row.SumAt()] : 0, share = reaches, faults = 0;
  for (int i = 0; i < kWidth; ++i) faults += !IsFinite(Widen(found[i]));
  const bool is_faulty = SumOverLanes<kLanes>(faults) > 0;
  // A huge key can outweigh the bias that hides it.
  bool is_redone = reaches && (is_faulty || (kHasBias && !(sum < -kMaskingBias)));
  const bool is_suspect = is_redone || (kHasBias && sum < kMaskingBias / 2);

  float results[kWidth] = {};
  if (__any_sync(kAllLanes, is_suspect)) {
    const Top top = FindTop(row, is_suspect, bias);
    const bool sees_none = is_suspect && top.bias < kMaskingBias;
    is_redone = is_redone || (is_suspect && !(sees_none && fabs(sum / top.bias - 1) < 1e-5f));
    const float redone = Recompute(row, is_redone, top.bias, queries, keys, values, bias, results);
    sum = sees_none ? top.bias : is_redone ? redone : sum;
    share = sees_none ? 1 / top.count : share;
  }
  if (row.HasPart() && (is_redone || !reaches)) {
    Store(y + row.At(), reaches ? Pack<T>(results) : Part{});
  }
  if (row.exists && row.lane == 0) {
    if (kHasSums && (is_suspect || !reaches)) sums[row.SumAt()] = sum;
    if (kHasShares) shares[row.SumAt()] = share;
  }
}
