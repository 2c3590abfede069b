// Fits plan::CostModel to tune_linear's CSV from an H100, and prints its constants in order.
// All lines are for one model. The fit minimizes the error of the estimates, and
// above all the time lost by trusting them.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <tuple>

#include "plan/cost_model.h"
#include "timing_kinds.h"

namespace blockscale::plan {
namespace {

struct Timing {
  LinearPlan plan;
  double nanoseconds;
};

struct Problem {
  LinearShape shape{0, 0, 0, true, false, 0};
  std::vector<Timing> timings;
};

using Constants = std::array<double, sizeof(CostModel) / sizeof(double)>;

// Lines for tiles that are not compiled any more are skipped.
std::vector<Problem> read_problems() {
  std::map<std::tuple<std::string, int, int64_t, int64_t, int64_t>, Problem> found;
  for (std::string line; std::getline(std::cin, line);) {
    std::ranges::replace(line, ',', ' ');
    std::istringstream fields(line);
    std::string kind;
    const LinearShape shape = read_shape(fields, kind);
    Tile tile{};
    int form = 0;
    int split = 0;
    int errors = 0;
    double microseconds = 0;
    fields >> tile.tokens >> tile.warpgroups >> tile.slabs >> tile.stage_k >> tile.blocks_per_sm >>
        form >> tile.slab_rows >> split >> errors >> microseconds;
    tile.form = static_cast<Form>(form);
    const std::span<const Tile> compiled = tiles(shape.pairing);
    const auto known = std::ranges::find(compiled, tile);
    if (!fields || known == compiled.end()) continue;
    if (const auto plan =
            make_plan(shape, kH100, static_cast<int>(known - compiled.begin()), split)) {
      Problem& problem = found[{kind, shape.groups, shape.tokens, shape.rows, shape.columns}];
      problem.shape = shape;
      problem.timings.push_back({*plan, microseconds * 1000});
    }
  }
  std::vector<Problem> problems;
  problems.reserve(found.size());
  for (const auto& entry : found) problems.push_back(entry.second);
  return problems;
}

struct Verdict {
  double squared_error = 0;
  double regret = 0;  // the logarithm of the chosen plan's time over the best one's
};

Verdict judge(const CostModel& model, const Problem& problem) {
  Verdict verdict;
  double best = INFINITY;
  double chosen = 0;
  double lowest_estimate = INFINITY;
  for (const Timing& timing : problem.timings) {
    const double estimate = model.nanoseconds(problem.shape, kH100, timing.plan);
    const double error = 2 * (estimate - timing.nanoseconds) / (estimate + timing.nanoseconds);
    verdict.squared_error += error * error / static_cast<double>(problem.timings.size());
    best = std::min(best, timing.nanoseconds);
    if (estimate < lowest_estimate)
      std::tie(lowest_estimate, chosen) = std::pair(estimate, timing.nanoseconds);
  }
  verdict.regret = std::log(chosen / best);
  return verdict;
}

double loss(const Constants& constants, const std::vector<Problem>& problems,
            double regret_weight) {
  double sum = 0;
  for (const Problem& problem : problems) {
    const Verdict verdict = judge(std::bit_cast<CostModel>(constants), problem);
    sum += verdict.squared_error + regret_weight * verdict.regret * (0.1 + verdict.regret);
  }
  return sum;
}

// The loss has steps, so this is a random search.
Constants fit(const std::vector<Problem>& problems) {
  const auto present = std::bit_cast<Constants>(cost_model(problems.at(0).shape.pairing));
  Constants constants = present;
  std::mt19937 random;
  std::normal_distribution<double> normal;
  for (const double regret_weight : {0.0, 3.0}) {
    double lowest = loss(constants, problems, regret_weight);
    for (int round = 0; round < 10000; ++round) {
      Constants trial = constants;
      const double spread = std::pow(0.5, 1 + random() % 6);
      for (int i = 0; i < 3; ++i)
        trial.at(random() % trial.size()) *= std::exp(spread * normal(random));
      const double value = loss(trial, problems, regret_weight);
      if (value < lowest) std::tie(lowest, constants) = std::pair(value, trial);
    }
  }
  // Constants that these problems do not depend on have only drifted.
  for (std::size_t i = 0; i < constants.size(); ++i) {
    Constants trial = constants;
    trial.at(i) = present.at(i);
    if (loss(trial, problems, 0) == loss(constants, problems, 0)) constants = trial;
  }
  return constants;
}

}  // namespace
}  // namespace blockscale::plan

int main() {
  using namespace blockscale::plan;
  const std::vector<Problem> problems = read_problems();
  const Constants constants = fit(problems);
  for (const double constant : constants) std::printf("%.4g, ", constant);
  std::puts("");
  double regret = 0;
  for (const Problem& problem : problems) {
    const double lost = judge(std::bit_cast<CostModel>(constants), problem).regret;
    regret += lost / static_cast<double>(problems.size());
    if (lost < 0.07) continue;
    std::fprintf(stderr, "G, M, N, K = %d, %ld, %ld, %ld loses %.0f%%\n", problem.shape.groups,
                 problem.shape.tokens, problem.shape.rows, problem.shape.columns,
                 100 * std::expm1(lost));
  }
  std::fprintf(stderr, "the mean loss is %.1f%%\n", 100 * std::expm1(regret));
}
