// The narrow kernel's producer: it copies entries into the ring, as they are.
#pragma once

#include "cuda/attention/sm90/narrow_memory.cuh"

namespace blockscale::gpu::sm90 {

// A warp takes a group of each tile. One lane finds an entry, and four neighbouring ones copy it.
template <int kHeads>
class NarrowProducer {
 public:
  __device__ NarrowProducer(const AttentionParams& params, NarrowMemory<kHeads>& memory, int warp)
      : params_(params), memory_(memory), group_(warp) {}

  __device__ void run(int token, const uint32_t* first_facts) {
    wait_for_prior_kernel();
    Facts facts(first_facts);
    RingPosition<kNarrowStages> at;
    for (bool has_token = true; has_token;) {
      const Tiles tiles(params_, token, facts);
      token += token_step();
      has_token = token < params_.problem.token_count;
      if (has_token) {
        facts = Facts(Facts::address(params_, token));
        if (group_ == 0) prefetch_lists(params_, token);
      }
      // A token without entries gets an empty tile.
      for (int tile = split_rank(), is_last = 0; is_last == 0; at.advance()) {
        const Ticket ticket = tiles.ask(params_, tile, own_entry());
        const Feed& feed = params_.feeds[tiles.source_of(tile)];
        tile += params_.splits;
        is_last = uniform(tile >= tiles.count());
        memory_.ring.sleep_until_empty(at);
        copy(place_of(feed, ticket), is_last != 0, at.slot);
        arrive_after_words(&memory_.ring.full[at.slot]);
        memory_.ring.mark_full(at);
      }
    }
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  __device__ int own_entry() const { return group_ * kGroupEntries + lane_index() % kGroupEntries; }

  // Entries that do not exist become zeros.
  __device__ void copy(const Place& place, bool is_last, int stage) const {
    const int lane = lane_index();
    NarrowHeader& header = memory_.headers[stage];
    const uint32_t exist = __ballot_sync(~0U, place.exists);
    if (lane < kGroupEntries)
      gather_pair_or_zero(&header.scales[own_entry()], place.scales, place.exists);
    BS_UNROLL
    for (int first = 0; first < kGroupEntries; first += kOctet) {
      const int owner = first + lane / 4;
      const auto* source = reinterpret_cast<const uint8_t*>(
          __shfl_sync(~0U, reinterpret_cast<uintptr_t>(place.values), owner) + lane % 4 * 16);
      uint8_t* destination = memory_.rows[stage].bytes +
                             group_ * kGroupEntries * attention::kValueBytes +
                             EntryRows::offset(owner, lane % 4);
      BS_UNROLL
      for (int byte = 0; byte < attention::kValueBytes; byte += 64)
        gather_or_zero(destination + byte, source + byte, (exist >> owner & 1) != 0);
    }
    if (lane == 0) header.exist[group_] = exist;
    if (lane + group_ == 0) header.is_last = is_last;
  }

  const AttentionParams& params_;
  NarrowMemory<kHeads>& memory_;
  const int group_;
};

}  // namespace blockscale::gpu::sm90
