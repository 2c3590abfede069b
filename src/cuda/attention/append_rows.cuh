// Fetches what is known of a token, and the rows that a compressor saves or pools.
#pragma once

#include "core/attention/append.h"
#include "cuda/attention/append_strip.cuh"

namespace blockscale::gpu::append {

// The compiler would move a plain load behind the branches on the numbers before it, and each would
// then cost a round trip.
__device__ __forceinline__ std::int32_t load_now(const std::int32_t* number) {
  return *static_cast<const volatile std::int32_t*>(number);
}

// One token's number in an IdView. Both types take the same two loads.
struct IdPlace {
  const std::int32_t* low;
  int high;  // words from there

  __device__ IdPlace(const IdView& ids, int token) : high(ids.type == IdType::kInt64 ? 1 : 0) {
    low = static_cast<const std::int32_t*>(ids.data) + (token * ids.row_stride << high);
  }

  __device__ int64_t read() const {
    const std::int32_t first = load_now(low);
    const std::int32_t upper = load_now(low + high) >> (high == 1 ? 0 : 31);
    return int64_t{upper} << 32 | static_cast<uint32_t>(first);
  }
};

// A token's stamp, and its slot in one cache.
struct Ticket {
  Stamp stamp;
  int64_t slot;
};

// `tokens` has window slots. A token outside 0 to `end` is padding.
class TicketPlace {
 public:
  __device__ TicketPlace(const Tokens& tokens, const IdView& slots, int token, int end)
      : token_(larger(smaller(token, end - 1), 0)),
        exists_(token == token_),
        has_request_(tokens.requests != nullptr),
        position_(tokens.positions, token_),
        window_slot_(tokens.window_slots, token_),
        slot_(slots, token_),
        request_(has_request_ ? tokens.requests + token_ : position_.low) {}

  __device__ Ticket read() const {
    const int request = load_now(request_);
    const int64_t position = position_.read();
    const int64_t window_slot = window_slot_.read();
    const int64_t slot = slot_.read();
    return {make_stamp(position, has_request_ ? request : token_, window_slot < 0 || !exists_),
            slot};
  }

  // The first of a block's dependent loads then comes from L2.
  __device__ void prefetch() const {
    prefetch_to_l2(position_.low);
    prefetch_to_l2(request_);
    prefetch_to_l2(window_slot_.low);
    prefetch_to_l2(slot_.low);
  }

 private:
  int token_;
  bool exists_;
  bool has_request_;
  IdPlace position_;
  IdPlace window_slot_;
  IdPlace slot_;
  const std::int32_t* request_;
};

template <class T>
__device__ __forceinline__ T* from_lane(T* pointer, int source) {
  return reinterpret_cast<T*>(__shfl_sync(~0U, reinterpret_cast<std::uintptr_t>(pointer), source));
}

__device__ __forceinline__ Stamp from_lane(const Stamp& stamp, int source) {
  return {__shfl_sync(~0U, stamp.position, source), __shfl_sync(~0U, stamp.request, source)};
}

__device__ __forceinline__ Ticket from_lane(const Ticket& ticket, int source) {
  return {from_lane(ticket.stamp, source), __shfl_sync(~0U, ticket.slot, source)};
}

// A place in shared memory for each thread's u and z of one row. Rows pass through it because loads
// into registers need room in L1, of which a small grid has less than one entry's rows.
template <int kThreads>
struct StagedRow {
  float4 values[kThreads];
  float4 scores[kThreads];

  // `u` is the thread's first value, and its z lies `half` floats on.
  __device__ void copy(const float* u, int half, bool exists) {
    copy_or_zero(&values[threadIdx.x], u, exists);
    copy_or_zero(&scores[threadIdx.x], u + half, exists);
  }

  __device__ float4 value() const { return values[threadIdx.x]; }

  __device__ float4 score(const float4& bias) const {
    const float4 z = scores[threadIdx.x];
    return {z.x + bias.x, z.y + bias.y, z.z + bias.z, z.w + bias.w};
  }
};

// What a staged z still lacks.
__device__ __forceinline__ float4 fetch_bias(Origin origin, const float* ape) {
  const float fill = origin == Origin::kNone ? -INFINITY : 0;
  float4 bias{fill, fill, fill, fill};
  if (origin == Origin::kProduct) bias = *reinterpret_cast<const float4*>(ape);
  return bias;
}

// The rows' copies have ended.
template <int kThreads, int kTerms>
__device__ __forceinline__ void add_rows(Pool (&pools)[kLaneValues],
                                         const StagedRow<kThreads>* rows,
                                         const float4 (&biases)[kTerms]) {
  float scores[kLaneValues][kTerms];
  float values[kLaneValues][kTerms];
  BS_UNROLL
  for (int i = 0; i < kTerms; ++i) {
    const float4 z = rows[i].score(biases[i]);
    const float4 u = rows[i].value();
    scores[0][i] = z.x, scores[1][i] = z.y, scores[2][i] = z.z, scores[3][i] = z.w;
    values[0][i] = u.x, values[1][i] = u.y, values[2][i] = u.z, values[3][i] = u.w;
  }
  BS_UNROLL
  for (int i = 0; i < kLaneValues; ++i) pools[i].add(scores[i], values[i]);
}

}  // namespace blockscale::gpu::append
