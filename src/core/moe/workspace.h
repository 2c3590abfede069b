// The expert layer's scratch memory. A "row" is one token at one expert.
#pragma once

#include "core/moe/rows.h"

namespace blockscale {

// Rows of one expert that the fused kernel multiplies at once.
struct alignas(16) RowTile {
  int expert;
  int first_row;
  int rows;
  int siblings;  // the expert's other tiles
};

struct alignas(16) RowSummary {
  int rows;  // in use, unless the layer is masked
  int tiles;
  int widest;  // the most rows in a tile
};

// Where a token's slot went. Both are -1 if it names no expert of this device.
struct alignas(8) RowPlace {
  int row = -1;
  int expert = -1;
};

// What sorting finds.
struct RowPlan {
  RowSummary* summary;
  std::int32_t* index;  // each expert's first row, then the end; if masked, its count
  RowPlace* places;     // of each token's slots
  RowTile* tiles;
};

// The bytes that one row takes in each of the matrices.
struct RowSizes {
  int64_t outer;   // x, and later the results
  int64_t middle;  // what the first product writes
  int64_t inner;   // what the second one reads
  int64_t block_scales;

  // The first product writes `middle_bytes` for each channel.
  constexpr RowSizes(int64_t hidden, int64_t width, int middle_bytes)
      : outer(round_up(hidden * 2, StagedRows::kAlignment)),
        middle(round_up(width * middle_bytes, StagedRows::kAlignment)),
        inner(round_up(width * 2, StagedRows::kAlignment)),
        block_scales(ceil_div(hidden, 32) * 4) {}

  constexpr int64_t total() const {
    return outer + middle + inner + block_scales +
           int64_t{sizeof(RowTile) + sizeof(RowPlace) + 2 * sizeof(float)};
  }
};

// The shared expert's rows: one for each of a chunk's tokens.
struct SharedRows {
  RowSizes sizes = {0, 0, 0};
  int64_t count = 0;

  constexpr int64_t bytes() const { return count * sizes.total(); }
};

class ExpertWorkspace {
 public:
  static constexpr int64_t kMostRows = 1 << 17;
  static constexpr int kMostMiddleBytes = 2 * sizeof(float);
  // The fused kernel may read this many rows beyond a tile, whose sums it then drops.
  static constexpr int kSpareRows = 16;

  // How many rows a chunk may have. Each chunk reads all weights again, so the bound is generous.
  static constexpr int64_t chunk_rows(const RowSizes& sizes, int64_t rows) {
    constexpr int64_t kBudget = int64_t{2} << 30;

    return smaller(smaller(rows, kMostRows), larger(kBudget / sizes.total(), kMaxTopK));
  }

  // There are several routed rows to a token, so a smaller budget seldom shortens a chunk.
  static constexpr SharedRows shared_rows(const RowSizes& sizes, int64_t tokens) {
    constexpr int64_t kBudget = int64_t{512} << 20;

    return {sizes,
            smaller(smaller(tokens, kMostRows), larger<int64_t>(kBudget / sizes.total(), 1))};
  }

  static constexpr int64_t bytes(const RowSizes& sizes, int64_t rows) {
    return (rows + kSpareRows) * sizes.total() + kIndexBytes + 16 * kPartAlignment;
  }

  // Enough for a chunk on any backend.
  static constexpr int64_t most_bytes(int64_t hidden, int64_t width, int64_t rows) {
    int64_t most = 0;
    for (int middle_bytes = 2; middle_bytes <= kMostMiddleBytes; middle_bytes *= 2) {
      const RowSizes sizes(hidden, width, middle_bytes);
      most = larger(most, bytes(sizes, chunk_rows(sizes, rows)));
    }
    return most;
  }

  // What a shared expert adds to that.
  static constexpr int64_t most_shared_bytes(int64_t hidden, int64_t width, int64_t tokens) {
    int64_t most = 0;
    for (int middle_bytes = 4; middle_bytes <= kMostMiddleBytes; middle_bytes *= 2)
      most = larger(most, shared_rows(RowSizes(hidden, width, middle_bytes), tokens).bytes());
    return most;
  }

  // The shared expert's rows of x and its scales follow the routed ones, so that one gather can
  // write both.
  ExpertWorkspace(void* memory, const RowSizes& sizes, int64_t rows, const SharedRows& shared = {})
      : next_(static_cast<uint8_t*>(memory)) {
    plan = {take<RowSummary>(sizeof(RowSummary)), take<std::int32_t>(kIndexBytes),
            take<RowPlace>(rows * int64_t{sizeof(RowPlace)}),
            take<RowTile>(rows * int64_t{sizeof(RowTile)})};
    outer_scales = take<float>((rows + shared.count) * 4);
    inner_scales = take<float>(rows * 4);
    block_scales = take<float>((rows + shared.count) * sizes.block_scales);
    outer = take<uint8_t>((rows + shared.count + kSpareRows) * sizes.outer);
    middle = take<uint8_t>((rows + kSpareRows) * sizes.middle);
    inner = take<uint8_t>((rows + kSpareRows) * sizes.inner);
    shared_scales = take<float>(shared.count * 4);
    shared_middle = take<uint8_t>(shared.count * shared.sizes.middle);
    shared_inner = take<uint8_t>(shared.count * shared.sizes.inner);
  }

  RowPlan plan = {};
  float* outer_scales = nullptr;
  float* inner_scales = nullptr;
  float* block_scales = nullptr;
  uint8_t* outer = nullptr;
  uint8_t* middle = nullptr;
  uint8_t* inner = nullptr;
  float* shared_scales = nullptr;  // of h
  uint8_t* shared_middle = nullptr;
  uint8_t* shared_inner = nullptr;

 private:
  static constexpr int64_t kIndexBytes = (kMaxExperts + 1) * 4;
  static constexpr int64_t kPartAlignment = 256;

  template <class T>
  T* take(int64_t size) {
    uint8_t* part = next_ + -reinterpret_cast<std::uintptr_t>(next_) % kPartAlignment;
    next_ = part + size;
    return reinterpret_cast<T*>(part);
  }

  uint8_t* next_;
};

}  // namespace blockscale
