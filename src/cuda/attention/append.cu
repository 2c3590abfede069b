// Appends tokens to a layer's caches. A block has one of three roles, and none waits for another:
//
//   window  A warp takes a token: norm, RoPE, quantize and write.
//   save    A warp copies one strip of several tokens' products to the state.
//   pool    A warp pools one strip of each entry that the block's tokens complete. The warps meet
//   for
//           the norm's sum, and each then writes its strip.
//
// A small call is bound by the pool's three dependent loads: the tokens' numbers, the page table,
// the rows. Weights, angles and ape travel beside the table. A large call is bound by memory.
// Blocks of the same tokens are then neighbours in the grid, so that the products come from memory
// only once.
#include "cuda/attention/append_rows.cuh"

namespace blockscale::gpu::append {
namespace {

constexpr int kSavedRows = 8;  // by a thread: for each token, as many as its entries
constexpr int kWindowWarps = 4;

// The fifth warp has the index key.
struct Short {
  static constexpr int kRatio = kShortRatio;
  static constexpr int kThreads = 32 * (kStrips + 1);
  static constexpr int kTerms = term_count(kRatio);
  static constexpr int kGroup = kSavedRows / 2;  // tokens
  // Up to this many tokens each has a block to pool in, because all of them may complete an entry.
  static constexpr int kFewTokens = 512;

  struct Shared {
    StagedRow<kThreads> rows[kTerms];
    Squares squares[kGroup][kStrips];
  };
};

// Each part of an entry's rows has four warps, and each thread a ring of its own.
struct Long {
  static constexpr int kRatio = kLongRatio;
  static constexpr int kWarps = kStrips * kPoolParts;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kStages = 3;
  static constexpr int kGroup = kSavedRows * kPoolParts;
  // These take the tokens in turn. An odd number gives each of a prompt's entries to another block.
  static constexpr int kMostPools = 127;

  struct Shared {
    StagedRow<kThreads> rows[kStages * kPoolStep];
    Term terms[kRatio];
    Squares squares[kStrips];
  };
};
static_assert(Short::kTerms >= kSavedRows && Long::kStages * kPoolStep >= kSavedRows);

template <class Config>
__device__ __forceinline__ typename Config::Shared& shared_storage() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<typename Config::Shared*>(memory);
}

// Every thread of a block calls this once, before its first load.
__device__ __forceinline__ void begin(const TicketPlace& place) {
  place.prefetch();
  begin_kernel();
}

// Nothing is written for a token from `end` on.
__device__ __forceinline__ void write_window(const AppendProblem& problem, int token, int end) {
  const Window& window = problem.window;
  const TicketPlace place(problem.tokens, problem.tokens.window_slots, token, end);
  begin(place);
  if (token >= end) return;
  RawChunk<kLaneValues> raw[kStrips];
  RawChunk<kLaneValues> weights[kStrips];
  BS_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    raw[strip] = fetch_strip(window.kv, token, strip);
    weights[strip] = fetch_strip(window.norm_weight, 0, strip);
  }
  const auto [stamp, slot] = place.read();
  const Angles angles = fetch_angles(problem.rope, stamp.position);
  Values values[kStrips];
  Squares squares;
  BS_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    raw[strip].convert(window.kv.dtype, values[strip]);
    add_squares(squares, values[strip]);
  }
  const float inv_rms = over_warp(squares).inverse_rms(kEntrySize, problem.norm_eps);
  BS_UNROLL
  for (int strip = 0; strip < kStrips; ++strip)
    normalize_strip(values[strip], inv_rms, weights[strip], window.norm_weight.dtype);
  rotate_strip(values[kStrips - 1], angles);
  if (!stamp.is_live() || !has_slot(window.cache, slot)) return;
  BS_UNROLL
  for (int strip = 0; strip < kStrips; ++strip)
    store_strip(window.cache, slot, strip, values[strip]);
}

// One strip, for the tokens from `first` on.
template <class Config>
__device__ __forceinline__ void save(const AppendProblem& problem, const Pooling& pooling,
                                     int strip, int first) {
  constexpr int kHalves = term_count(Config::kRatio) / Config::kRatio;
  constexpr int kTokens = kSavedRows / kHalves;
  auto& rows = shared_storage<Config>().rows;
  const int count = problem.token_count;
  const TicketPlace place(problem.tokens, pooling.state_slots, first + lane() % kTokens, count);
  begin(place);
  if (first >= count || pooling.product.data == nullptr) return;
  const auto half = static_cast<int>(pooling.ape.columns);
  const auto column = [&](int i) { return i % kHalves * (half / kHalves) + column_in(strip); };
  BS_UNROLL
  for (int i = 0; i < kSavedRows; ++i) {
    const int token = first + i / kHalves;
    rows[i].copy(float_row(pooling.product, smaller(token, count - 1)) + column(i), half,
                 token < count);
  }
  commit_copies();
  const auto [stamp, slot] = place.read();
  float4 biases[kSavedRows];
  BS_UNROLL
  for (int i = 0; i < kSavedRows; ++i) {
    const int phase = __shfl_sync(~0U, stamp.position, i / kHalves) & (Config::kRatio - 1);
    biases[i] = fetch_bias(Origin::kProduct, float_row(pooling.ape, phase) + column(i));
  }
  float* own_row = stamp.is_live() ? state_row(pooling, slot) : nullptr;
  wait_for_copies<0>();
  BS_UNROLL
  for (int i = 0; i < kSavedRows; ++i) {
    float* row = from_lane(own_row, i / kHalves);
    const auto put = [&](int offset, const float4& four) {
      store_if(
          row != nullptr, row + offset,
          uint4{float_bits(four.x), float_bits(four.y), float_bits(four.z), float_bits(four.w)});
    };
    put(column(i), rows[i].value());
    put(half + column(i), rows[i].score(biases[i]));
  }
}

// One strip of an entry, from its pools to the cache's values.
struct Pooled {
  RawChunk<kLaneValues> weights{};
  Angles angles{};
  Values values = {};

  __device__ void fetch(const AppendProblem& problem, const Pooling& pooling, int strip,
                        Stamp stamp) {
    weights = fetch_strip(pooling.norm_weight, 0, strip);
    angles = fetch_angles(problem.rope, stamp.position + 1 - problem.ratio);
  }

  // Returns the strip's squares.
  __device__ Squares take(const Pool (&pools)[kLaneValues]) {
    BS_UNROLL
    for (int i = 0; i < kLaneValues; ++i) values[i] = pools[i].result();
    Squares squares;
    add_squares(squares, values);
    return over_warp(squares);
  }

  __device__ void finish(const Pooling& pooling, float inv_rms, bool is_last_strip) {
    normalize_strip(values, inv_rms, weights, pooling.norm_weight.dtype);
    if (is_last_strip) rotate_strip(values, angles);
  }
};

__device__ __forceinline__ Squares over_strips(const Squares (&strips)[kStrips]) {
  Squares sum = strips[0];
  BS_UNROLL
  for (int strip = 1; strip < kStrips; ++strip) sum.add(strips[strip]);
  return sum;
}

// For each i below Short::kTerms, lane i has the stamp of the token that may hold term i.
__device__ __forceinline__ void pool_short_terms(Pool (&pools)[kLaneValues], const Pooling& pooling,
                                                 int strip, int token, Stamp own, Stamp earlier) {
  auto& rows = shared_storage<Short>().rows;
  const auto half = static_cast<int>(pooling.ape.columns);
  const auto column = [&](int i) { return i / Short::kRatio * (half / 2) + column_in(strip); };
  const int back = Short::kTerms - 1 - lane() % Short::kTerms;
  // These loads start before the table's. Later, ptxas would put them behind the wait for the rows.
  const unsigned fresh = __ballot_sync(~0U, is_in_batch(own, back, earlier));
  float4 biases[Short::kTerms];
  BS_UNROLL
  for (int i = 0; i < Short::kTerms; ++i) {
    biases[i] = fetch_bias((fresh >> i & 1) != 0 ? Origin::kProduct : Origin::kState,
                           float_row(pooling.ape, i % Short::kRatio) + column(i));
  }
  const Term term = find_term(pooling, token, own, back, earlier);
  const unsigned missing = __ballot_sync(~0U, term.origin == Origin::kNone);
  const float* sources[Short::kTerms];
  BS_UNROLL
  for (int i = 0; i < Short::kTerms; ++i) sources[i] = from_lane(term.row, i) + column(i);
  BS_UNROLL
  for (int i = 0; i < Short::kTerms; ++i) rows[i].copy(sources[i], half, (missing >> i & 1) == 0);
  commit_copies();
  BS_UNROLL
  for (int i = 0; i < Short::kTerms; ++i) {
    if ((missing >> i & 1) != 0) biases[i] = fetch_bias(Origin::kNone, nullptr);
  }
  wait_for_copies<0>();
  add_rows(pools, rows, biases);
}

// The entries that the tokens from `first` to `end` complete, which are one group at most.
__device__ __forceinline__ void pool_short(const AppendProblem& problem, int first, int end) {
  constexpr int kBefore = Short::kTerms - 1;
  const bool is_key = warp_index() == kStrips;
  const int strip = warp_index() % kStrips;
  const Pooling& pooling = problem.poolings[is_key];
  const int64_t slots = is_key ? problem.key_cache.pages * problem.key_cache.page_keys
                               : problem.cache.pages * problem.cache.page_size;
  const TicketPlace place(problem.tokens, pooling.slots, first - kBefore + lane(), end);
  begin(place);
  const Ticket ticket = place.read();
  // Every warp finds the same tokens, so all of them reach the barrier.
  unsigned pending = __ballot_sync(~0U, ticket.stamp.completes(Short::kRatio)) >> kBefore;
  for (; pending != 0; pending &= pending - 1) {
    const int index = __ffs(static_cast<int>(pending)) - 1;
    const auto [own, slot] = from_lane(ticket, index + kBefore);
    const Stamp earlier = from_lane(ticket.stamp, index + lane() % Short::kTerms);
    const bool is_kept = slot >= 0 && slot < slots;
    auto& strips = shared_storage<Short>().squares[index];
    Pooled pooled;
    Squares squares;
    if (is_kept) {
      pooled.fetch(problem, pooling, strip, own);
      Pool pools[kLaneValues];
      pool_short_terms(pools, pooling, strip, first + index, own, earlier);
      squares = pooled.take(pools);
      if (!is_key && lane() == 0) strips[strip] = squares;
    }
    __syncthreads();
    if (!is_kept) continue;
    if (is_key) {
      pooled.finish(pooling, squares.inverse_rms(indexer::kKeySize, problem.norm_eps), true);
      store_key(indexer::place_of(problem.key_cache, slot), pooled.values);
    } else {
      const float inv_rms = over_strips(strips).inverse_rms(kEntrySize, problem.norm_eps);
      pooled.finish(pooling, inv_rms, strip == kStrips - 1);
      store_strip(problem.cache, slot, strip, pooled.values);
    }
  }
}

// The kPartTerms terms from `first` on.
__device__ __forceinline__ void pool_long_terms(Pool (&pools)[kLaneValues], const Pooling& pooling,
                                                int strip, int first) {
  constexpr int kSteps = kPartTerms / kPoolStep;
  auto& shared = shared_storage<Long>();
  const int column = column_in(strip);
  const auto stage = [&](int step) { return shared.rows + step % Long::kStages * kPoolStep; };
  const auto start = [&](int step) {
    if (step < kSteps) {
      BS_UNROLL
      for (int i = 0; i < kPoolStep; ++i) {
        const Term term = shared.terms[first + step * kPoolStep + i];
        stage(step)[i].copy(term.row + column, kEntrySize, term.origin != Origin::kNone);
      }
    }
    commit_copies();
  };
  BS_UNROLL
  for (int step = 0; step < Long::kStages - 1; ++step) start(step);
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    float4 biases[kPoolStep];
    BS_UNROLL
    for (int i = 0; i < kPoolStep; ++i) {
      const int term = first + step * kPoolStep + i;
      biases[i] = fetch_bias(shared.terms[term].origin, float_row(pooling.ape, term) + column);
    }
    start(step + Long::kStages - 1);
    wait_for_copies<Long::kStages - 1>();
    add_rows(pools, stage(step), biases);
  }
}

// The whole block calls this. Its three barriers also keep one entry apart from the next.
__device__ __forceinline__ void pool_long_entry(const AppendProblem& problem, int token,
                                                const Ticket& ticket) {
  static_assert(kPoolParts == 2);
  auto& shared = shared_storage<Long>();
  const Pooling& pooling = problem.poolings[0];
  const int strip = warp_index() % kStrips;
  const bool is_first_part = warp_index() < kStrips;
  Pooled pooled;
  pooled.fetch(problem, pooling, strip, ticket.stamp);
  if (threadIdx.x < Long::kRatio) {
    const int back = Long::kRatio - 1 - static_cast<int>(threadIdx.x);
    const TicketPlace earlier(problem.tokens, pooling.slots, token - back, token + 1);
    shared.terms[threadIdx.x] = find_term(pooling, token, ticket.stamp, back, earlier.read().stamp);
  }
  __syncthreads();
  Pool pools[kLaneValues];
  pool_long_terms(pools, pooling, strip, is_first_part ? 0 : kPartTerms);
  // The second part hands its pools over in its own ring, which is now idle.
  if (!is_first_part) {
    BS_UNROLL
    for (int i = 0; i < kLaneValues; ++i)
      shared.rows[i].values[threadIdx.x] = {pools[i].most, pools[i].total, pools[i].sum, 0};
  }
  __syncthreads();
  if (is_first_part) {
    BS_UNROLL
    for (int i = 0; i < kLaneValues; ++i) {
      const float4 later = shared.rows[i].values[threadIdx.x + Long::kThreads / 2];
      pools[i].merge({later.x, later.y, later.z});
    }
    const Squares squares = pooled.take(pools);
    if (lane() == 0) shared.squares[strip] = squares;
  }
  __syncthreads();
  if (!is_first_part) return;
  const float inv_rms = over_strips(shared.squares).inverse_rms(kEntrySize, problem.norm_eps);
  pooled.finish(pooling, inv_rms, strip == kStrips - 1);
  store_strip(problem.cache, ticket.slot, strip, pooled.values);
}

// The entries that tokens `first`, `first + step` and so on complete. Every warp finds the same.
__device__ __forceinline__ void pool_long(const AppendProblem& problem, int first, int step) {
  const auto place = [&](int start) {
    return TicketPlace(problem.tokens, problem.poolings[0].slots, start + lane() * step,
                       problem.token_count);
  };
  begin(place(first));
  for (int start = first; start < problem.token_count; start += 32 * step) {
    const Ticket ticket = place(start).read();
    const bool is_kept = has_slot(problem.cache, ticket.slot);
    unsigned pending = __ballot_sync(~0U, is_kept & ticket.stamp.completes(Long::kRatio));
    for (; pending != 0; pending &= pending - 1) {
      const int index = __ffs(static_cast<int>(pending)) - 1;
      pool_long_entry(problem, start + index * step, from_lane(ticket, index));
    }
  }
}

// The grid has `roles` blocks for each group of tokens.
struct Roles {
  int pools;  // Short: the first of each group's. Long: further blocks, before all groups.
  int per_group;
};

__global__ void __launch_bounds__(32 * kWindowWarps)
    window_kernel(const __grid_constant__ AppendProblem problem) {
  write_window(problem, static_cast<int>(blockIdx.x) * kWindowWarps + warp_index(),
               problem.token_count);
}

__global__ void __launch_bounds__(Short::kThreads, 4)
    short_ratio_kernel(const __grid_constant__ AppendProblem problem, const Roles roles) {
  const auto role = static_cast<int>(blockIdx.x % roles.per_group);
  const int first = static_cast<int>(blockIdx.x / roles.per_group) * Short::kGroup;
  const int end = smaller(first + Short::kGroup, problem.token_count);
  if (role < roles.pools) {
    pool_short(problem, first + role, roles.pools == 1 ? end : smaller(first + role + 1, end));
  } else if (role == roles.pools) {
    save<Short>(problem, problem.poolings[warp_index() == kStrips], warp_index() % kStrips, first);
  } else {
    write_window(problem, first + warp_index(), end);
  }
}

__global__ void __launch_bounds__(Long::kThreads, 2)
    long_ratio_kernel(const __grid_constant__ AppendProblem problem, const Roles roles) {
  const int block = static_cast<int>(blockIdx.x) - roles.pools;
  if (block < 0) return pool_long(problem, static_cast<int>(blockIdx.x), roles.pools);
  const int role = block % roles.per_group;
  const int first = block / roles.per_group * Long::kGroup;
  if (role == 0) {
    save<Long>(problem, problem.poolings[0], warp_index() % kStrips,
               first + warp_index() / kStrips * kSavedRows);
  } else {
    write_window(problem, first + (role - 1) * Long::kWarps + warp_index(), problem.token_count);
  }
}

// The positions stand in for numbers that are absent, so that no load needs a branch. As window
// slots they mark the same padding, and as other slots they meet a cache without pages.
AppendProblem with_all_numbers(AppendProblem problem) {
  const auto fill = [&](IdView& ids) {
    if (ids.data == nullptr) ids = problem.tokens.positions;
  };
  fill(problem.tokens.window_slots);
  for (Pooling& pooling : problem.poolings) {
    fill(pooling.state_slots);
    fill(pooling.slots);
  }
  return problem;
}

void launch_for(const Stream& stream, const AppendProblem& problem) {
  const int count = problem.token_count;
  const int windows = problem.window.kv.data != nullptr ? 1 : 0;
  if (problem.ratio == kShortRatio) {
    const int pools = count <= Short::kFewTokens ? Short::kGroup : 1;
    const Roles roles{pools, pools + 1 + windows};
    const dim3 blocks(ceil_div(count, Short::kGroup) * roles.per_group);
    launch(stream, short_ratio_kernel, {blocks, Short::kThreads, sizeof(Short::Shared)}, problem,
           roles);
  } else if (problem.ratio == kLongRatio) {
    const Roles roles{smaller(count, Long::kMostPools), 1 + windows * Long::kGroup / Long::kWarps};
    const dim3 blocks(roles.pools + ceil_div(count, Long::kGroup) * roles.per_group);
    launch(stream, long_ratio_kernel, {blocks, Long::kThreads, sizeof(Long::Shared)}, problem,
           roles);
  } else {
    launch(stream, window_kernel, {dim3(ceil_div(count, kWindowWarps)), 32 * kWindowWarps},
           problem);
  }
}

}  // namespace
}  // namespace blockscale::gpu::append

namespace blockscale::gpu {

void run(const Target& target, const attention::AppendProblem& problem) {
  append::launch_for(Stream(target.context), append::with_all_numbers(problem));
}

}  // namespace blockscale::gpu
