// Prints tests/python/data/tile_calls.txt: for each tile of the Hopper GEMM and of the portable
// one, and for some splits of K, the cheapest call that picks it. It fails if it finds none for a
// tile.
#include <algorithm>
#include <iostream>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <tuple>
#include <vector>

#include "tile_calls.h"

namespace blockscale::plan {
namespace {

constexpr std::array kKinds = {"nvfp4", "mxfp4",    "mxfp4-fp8", "mxfp4-coarse", "fp8",
                               "bf16",  "fp8-rows", "fp8-fine",  "fp8-bf16"};
constexpr std::array kSplits = {2, 3, kMaxSplit};

// Each combination is tried. Sizes are in tiles, slabs and blocks of 128, less a ragged edge.
struct Search {
  std::vector<int> groups;
  std::vector<int> token_tiles;
  std::vector<int> slabs;
  std::vector<int> blocks;
  std::vector<int> sms;
};

// With few SMs, small problems have the waves of large ones, and each block takes several tiles.
const Search kSmall = {{1, 3},
                       {1, 2, 3},
                       {1, 2, 3, 4, 6, 8, 12},
                       {2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32},
                       {1, 2, 3, 8}};
const Search kLarge = {{1},
                       {1, 2, 3, 4, 5, 8, 16},
                       {1, 2, 3, 5, 8, 16, 24, 32, 48, 64, 112, 192, 256},
                       {1, 2, 4, 8, 16, 32, 56, 128},
                       {0, 4, 5, 6, 16, 32}};

struct Call {
  std::string fields;
  LinearShape shape;
  LinearPlan plan;
  std::tuple<bool, bool, bool, int64_t> rank;  // the lowest is the best
};

int stage_bytes(Pairing pairing, const Tile& size) {
  return size.stage_k *
         (size.rows() * weight_bits(pairing) / 8 + size.tokens * (has_fp8_input(pairing) ? 1 : 2));
}

// Whether a block uses a slot of its ring of stages twice. Without a split it also takes three
// tiles, which does the same for the scales and the results.
bool wraps_rings(const LinearShape& shape, const LinearPlan& plan) {
  const Tile& size = tiles(shape.pairing)[plan.tile];
  const Schedule& schedule = plan.schedule;
  const int most_slots = (228 << 10) / size.blocks_per_sm / stage_bytes(shape.pairing, size);
  const int rounds = ceil_div(plan.likely_tiles(), schedule.clusters);
  return rounds * schedule.stages / schedule.split > most_slots &&
         (schedule.split > 1 || rounds >= 3);
}

// Tiles that end within a block of weight scales need two in a row, since the second differs.
bool fills_its_tile(const LinearShape& shape, const LinearPlan& plan) {
  const Tile& size = tiles(shape.pairing)[plan.tile];
  return plan.schedule.tiling.tile_tokens > size.tokens - 8 &&
         (size.slab_rows % 128 == 0 || shape.rows > 2 * size.rows() - 16);
}

// So that the calls serve every Hopper GPU. An H20 has the fewest SMs.
bool holds_on_a_small_gpu(const LinearShape& shape, const LinearPlan& plan) {
  DeviceFacts small = kH100;
  for (auto& counts : small.clusters) {
    for (int& count : counts) count = count * 78 / 132;
  }
  const LinearPlan other = plan_linear(shape, small);
  return other.tile == plan.tile && other.schedule.split == plan.schedule.split;
}

// racecheck's time follows this.
int64_t shared_traffic(const LinearShape& shape, const LinearPlan& plan) {
  const Tile& size = tiles(shape.pairing)[plan.tile];
  return int64_t{plan.likely_tiles()} * (plan.schedule.stages * stage_bytes(shape.pairing, size) +
                                         plan.schedule.split * size.rows() * size.tokens * 4);
}

template <class... Numbers>
Call make_call(const std::string& kind, Numbers... numbers) {
  std::stringstream stream;
  stream << kind;
  ((stream << ' ' << numbers), ...);
  const std::string fields = stream.str();
  std::string same_kind;
  const LinearShape shape = read_call(stream, same_kind);
  const LinearPlan plan = plan_linear(shape, kH100);
  return {fields, shape, plan,
          std::tuple(!wraps_rings(shape, plan), !fills_its_tile(shape, plan),
                     !holds_on_a_small_gpu(shape, plan), shared_traffic(shape, plan))};
}

class Finder {
 public:
  explicit Finder(const std::string& kind)
      : kind_(kind), pairing_(make_call(kind, 1, 1, 1, 32, 0, 0).shape.pairing) {}

  Pairing pairing() const { return pairing_; }
  bool has_all_tiles() const { return by_tile_.size() == tiles(pairing_).size(); }
  bool has_tile(int tile) const { return by_tile_.contains(tile); }

  void run(const Search& search) {
    std::set<int> token_counts;
    for (const Tile& size : tiles(pairing_)) {
      for (const int count : search.token_tiles) token_counts.insert(count * size.tokens - 3);
    }
    for (const int groups : search.groups) {
      for (const int tokens : token_counts) try_weights(search, groups, tokens);
    }
  }

  void print() const {
    std::set<std::string> names;
    for (const auto* calls : {&by_tile_, &by_split_}) {
      for (const auto& [key, call] : *calls) {
        const std::string name = call_name(kind_, pairing_, call.plan);
        if (names.insert(name).second) std::cout << call.fields << ' ' << name << '\n';
      }
    }
  }

 private:
  void try_weights(const Search& search, int groups, int tokens) {
    for (const int slabs : search.slabs) {
      for (const int blocks : search.blocks) {
        for (const int sms : search.sms) {
          for (const int is_invariant : {0, 1}) {
            offer(make_call(kind_, groups, tokens, slabs * slab::kRows - 8, blocks * 128 - 32, sms,
                            is_invariant));
          }
        }
      }
    }
  }

  void offer(const Call& call) {
    const auto keep = [&](std::map<int, Call>& calls, int key) {
      Call& best = calls.try_emplace(key, call).first->second;
      if (call.rank < best.rank) best = call;
    };
    keep(by_tile_, call.plan.tile);
    const int split = call.plan.schedule.split;
    if (std::ranges::count(kSplits, split) > 0) keep(by_split_, split);
  }

  std::string kind_;
  Pairing pairing_;
  std::map<int, Call> by_tile_;
  std::map<int, Call> by_split_;
};

// The rings of portable tiles start anew with each tile, and are shorter than this.
constexpr int kPortableStages = 9;

// The fields after the kind, or nothing. Any GPU has this many SMs, so all pick alike.
std::string find_portable_call(int tile) {
  const PortableTile& size = kPortableTiles.at(tile);
  const int stage_k = size.parts * size.part_units * slab::kUnitK;
  std::string best;
  int64_t least = 0;
  for (int count = 0; count < 16; ++count) {
    const int tokens = (count / 4 + 1) * size.tokens - 3;
    const int rows = (count % 4 + 1) * size.rows - 3;
    for (const int stages : {kPortableStages, 2 * kPortableStages, 8 * kPortableStages}) {
      for (int choice = 0; choice < 2 * 32; ++choice) {
        const Call call =
            make_call("nvfp4", 1, tokens, rows, stages * stage_k - 32, choice / 2 + 1, choice % 2);
        const int64_t cost = call.shape.tokens * rows * call.shape.columns;
        if (portable_tile(call.shape) != tile || (!best.empty() && cost >= least)) continue;
        best = call.fields.substr(call.fields.find(' '));
        least = cost;
      }
    }
  }
  return best;
}

bool print_portable_calls() {
  bool has_all = true;
  for (int tile = 0; tile < std::ssize(kPortableTiles); ++tile) {
    const std::string fields = find_portable_call(tile);
    for (const char* kind : {"nvfp4", "mxfp4"}) {
      if (fields.empty()) {
        std::cerr << "find_tile_calls: no call picks " << portable_name(kind, tile) << '\n';
        has_all = false;
      } else {
        std::cout << kind << fields << ' ' << portable_name(kind, tile) << '\n';
      }
    }
  }
  return has_all;
}

int run() {
  std::cout
      << "# Made by tools/find_tile_calls.cpp.\n# KIND G M N K NUM_SMS BATCH_INVARIANT NAME\n";
  std::map<std::pair<Pairing, int>, bool> is_reached;
  for (const char* kind : kKinds) {
    Finder finder(kind);
    finder.run(kSmall);
    if (!finder.has_all_tiles()) finder.run(kLarge);
    finder.print();
    for (int tile = 0; tile < std::ssize(tiles(finder.pairing())); ++tile)
      is_reached[{finder.pairing(), tile}] |= finder.has_tile(tile);
  }
  int status = print_portable_calls() ? 0 : 1;
  for (const auto& [tile, reached] : is_reached) {
    if (reached) continue;
    std::cerr << "find_tile_calls: no call picks " << tile_name(tile.first, tile.second)
              << " of pairing " << static_cast<int>(tile.first) << '\n';
    status = 1;
  }
  return status;
}

}  // namespace
}  // namespace blockscale::plan

int main() { return blockscale::plan::run(); }
