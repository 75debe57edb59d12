// A stage takes some operands from each cell of a row, and gives each cell some products of them
// all. Every thread calls `Send` and then `Receive`. The blocks of a team share the work in one of
// three ways:
//
//   Gather      Each block gets all operands in its shared memory, and computes its own products.
//   Scatter     Each multiplies its own operands, and sends every block its part of the sums. That
//               is less to send where there are more operands than products, as in a gradient.
//   GridGather  As Gather, through global memory, for more blocks than a cluster has.
//
// Sums are added in a fixed order. Rounds alternate between two buffers, since a block can be one
// round ahead of another.
#include "ops/scan/product.cuh"

constexpr int kAllUnits = kBlocks * kUnits;

// The place of this thread's cell.
struct Place {
  __forceinline__ Place() {
    // Pairs of rows lie side by side, as they come out of the tensor cores.
    int thread = threadIdx.x;
    row = TakeDigit<2>(thread);
    unit = TakeDigit<kUnits>(thread);
    row += 2 * thread;
    team = blockIdx.x;
    block = TakeDigit<kBlocks>(team);
    column = block * kUnits + unit;
    has_cell = kRows * kUnits == kThreads || row < kRows;
  }

  int row, unit, block, team, column;
  bool has_cell;  // The same for all of a warp.
};

// The padding puts two rows on different banks.
template <typename T, int size>
struct alignas(16) Vectors {
  Vector<T, 16 / sizeof(T)> operator()(int row, int i) const {
    return reinterpret_cast<const Vector<T, 16 / sizeof(T)>&>(at[row][i]);
  }

  T at[kRows][(size * sizeof(T) | 64) / sizeof(T)];
};

template <typename T, int size>
struct alignas(16) Sums {
  T& operator()(int row, int i) { return at[row / 2][i][row % 2]; }

  T at[kRows / 2][size + 4][2];
};

// Signals that what the cluster's blocks have sent to this one is there.
class Exchange {
 public:
  void Open() {
    static_assert(kBlocks == 1 || kHasClusters || kIsCooperative,
                  "For an older GPU, export under jco.options(compute_capability=(8, 0)).");
    if constexpr (kIsCluster) {
      if (threadIdx.x < 2) mailboxes_[threadIdx.x].Open();
      SyncCluster();
    }
  }

  template <typename T, int n>
  void Send(int round, int block, T* place, const Vector<T, n>& x) {
    if constexpr (kIsCluster) {
      for (int i = 0; i < x.kWords; ++i) {
        mailboxes_[round & 1].Send(block, reinterpret_cast<uint4*>(place) + i, x.words[i]);
      }
    }
  }

  void Await(int round, int bytes) {
    if constexpr (kIsCluster) {
      if (threadIdx.x == 0) mailboxes_[round & 1].Expect(bytes);
      mailboxes_[round & 1].Await(round >> 1);
    } else {
      __syncthreads();
    }
  }

  // A block's shared memory must outlive all that was sent to it.
  void Close() {
    if constexpr (kIsCluster) SyncCluster();
  }

 private:
  static constexpr bool kIsCluster = kBlocks > 1 && !kIsCooperative;
  Mailbox mailboxes_[2];
};

template <typename T, int products, int outputs, int inputs, int splits, bool is_exact>
class Stage {
 public:
  using Wide = WideOf<T>;
  struct Results {
    Wide at[products];
  };

  __forceinline__ void Start(const T* weights, long long number, bool has_cell, bool is_real) {
    place_.has_cell = has_cell;
    product_.Start(weights, number);
    is_real_ = is_real;
  }

 protected:
  // The cells that only pad have weights of zero, which would not stop a NaN.
  T Operand(Wide x) const { return product_.AsOperand(is_real_ ? x : 0); }

  template <int parts>
  __forceinline__ Results Add(Sums<Wide, products * kUnits> (&sums)[parts]) const {
    Results found = {};
    if (!place_.has_cell) return found;
#pragma unroll
    for (int i = 0; i < products; ++i) {
      found.at[i] = sums[0](place_.row, i * kUnits + place_.unit);
#pragma unroll
      for (int part = 1; part < parts; ++part) {
        found.at[i] += sums[part](place_.row, i * kUnits + place_.unit);
      }
    }
    return found;
  }

  // Multiplies the vectors that `read` gives by this block's own outputs' weights.
  template <typename Reader>
  __forceinline__ Results Multiply(Reader read, Sums<Wide, products * kUnits> (&sums)[splits]) {
    product_(read, [&](int split, int row, int output, const auto& four) {
      Store(&sums[split](row, output), four);
    });
    __syncthreads();
    ++round_;
    return Add(sums);
  }

  Product<T, outputs, inputs, splits, is_exact> product_;
  Place place_;
  unsigned round_ = 0;
  bool is_real_;
};

template <typename T, int operands, int products, int inputs, int splits, bool is_exact>
class Gather : public Stage<T, products, products * kUnits, inputs, splits, is_exact> {
 public:
  struct Shared {
    Vectors<T, inputs> vectors[2];
    Sums<WideOf<T>, products * kUnits> sums[2][splits];
    alignas(16) T outgoing[kBlocks > 1 ? kWarps : 1][operands][2][16];
    Exchange exchange;
  };

  void Open(Shared& shared, unsigned char*) { (shared_ = &shared)->exchange.Open(); }
  void Close() { shared_->exchange.Close(); }

  __forceinline__ void Send(const WideOf<T> (&x)[operands]) {
    const Place& place = this->place_;
    if (!place.has_cell) return;
    auto& all = shared_->vectors[this->round_ & 1].at;
    if constexpr (kBlocks == 1) {
      for (int i = 0; i < operands; ++i)
        all[place.row][i * kUnits + place.unit] = this->Operand(x[i]);
    } else {
      // A warp has 16 units of two rows, which go out 16 bytes at a time.
      constexpr int kWidth = 16 / sizeof(T), kMessages = 32 / kWidth * operands * kBlocks;
      auto& outgoing = shared_->outgoing[threadIdx.x / kWarp];
      for (int i = 0; i < operands; ++i)
        outgoing[i][place.row % 2][place.unit % 16] = this->Operand(x[i]);
      __syncwarp();
#pragma unroll
      for (int first = 0; first < kMessages; first += kWarp) {
        int message = first + threadIdx.x % kWarp;
        if (kMessages % kWarp != 0 && message >= kMessages) break;
        const int unit = kWidth * TakeDigit<16 / kWidth>(message), row = TakeDigit<2>(message);
        const int i = TakeDigit<operands>(message);
        shared_->exchange.Send(
            this->round_, message,
            &all[place.row / 2 * 2 + row][i * kAllUnits + place.column / 16 * 16 + unit],
            reinterpret_cast<const Vector<T, kWidth>&>(outgoing[i][row][unit]));
      }
    }
  }

  __forceinline__ auto Receive() {
    const int round = this->round_;
    shared_->exchange.Await(round, kRows * inputs * sizeof(T));
    const auto& vectors = shared_->vectors[round & 1];
    return this->Multiply([&](int row, int i) { return vectors(row, i); },
                          shared_->sums[round & 1]);
  }

 private:
  Shared* shared_;
};

template <typename T, int operands, int products, int inputs, int splits, bool is_exact>
class Scatter : public Stage<T, products, products * kAllUnits, inputs, splits, is_exact> {
 public:
  struct Shared {
    Vectors<T, inputs> vectors[2];
    Sums<WideOf<T>, products * kUnits> sums[2][kBlocks];
    Exchange exchange;
  };

  void Open(Shared& shared, unsigned char*) { (shared_ = &shared)->exchange.Open(); }
  void Close() { shared_->exchange.Close(); }

  __forceinline__ void Send(const WideOf<T> (&x)[operands]) {
    constexpr int kOwn = products * kUnits;
    const Place& place = this->place_;
    const int round = this->round_;
    auto& vectors = shared_->vectors[round & 1];
    if (place.has_cell) {
      for (int i = 0; i < operands; ++i)
        vectors.at[place.row][i * kUnits + place.unit] = this->Operand(x[i]);
    }
    __syncthreads();
    auto& own = shared_->sums[round & 1][place.block];
    this->product_([&](int row, int i) { return vectors(row, i); },
                   [&](int, int row, int output, const auto& four) {
                     shared_->exchange.Send(round, output / kOwn, &own(row, output % kOwn), four);
                   });
  }

  __forceinline__ auto Receive() {
    const int round = this->round_++;
    shared_->exchange.Await(round, kRows * products * kAllUnits * sizeof(WideOf<T>));
    return this->Add(shared_->sums[round & 1]);
  }

 private:
  Shared* shared_;
};

// The launch is cooperative, so all blocks run at once, and none waits in vain.
template <typename T, int operands, int products, int inputs, int splits, bool is_exact>
class GridGather : public Stage<T, products, products * kUnits, inputs, splits, is_exact> {
 public:
  struct Shared {
    Sums<WideOf<T>, products * kUnits> sums[splits];
  };

  // `boards` starts as zeros.
  void Open(Shared& shared, unsigned char* boards) {
    shared_ = &shared;
    board_ = reinterpret_cast<Board*>(boards) + this->place_.team;
  }
  void Close() {}

  __forceinline__ void Send(const WideOf<T> (&x)[operands]) {
    const Place& place = this->place_;
    if (place.has_cell) {
      T* const row = board_->vectors[this->round_ & 1][place.row];
      for (int i = 0; i < operands; ++i) row[i * kAllUnits + place.column] = this->Operand(x[i]);
    }
    __syncthreads();
    if (threadIdx.x == kThreads - 1) Arrive(&board_->arrivals);
  }

  __forceinline__ auto Receive() {
    if (threadIdx.x == kThreads - 1) AwaitArrivals(&board_->arrivals, (this->round_ + 1) * kBlocks);
    __syncthreads();
    const auto& vectors = board_->vectors[this->round_ & 1];
    const auto read = [&](int row, int i) {
      return Vector<T, 16 / sizeof(T)>{__ldcg(reinterpret_cast<const uint4*>(&vectors[row][i]))};
    };
    return this->Multiply(read, shared_->sums);
  }

 private:
  struct Board {
    unsigned arrivals, rest_of_line[31];
    T vectors[2][kRows][inputs];
  };

  Shared* shared_;
  Board* board_;
};
