#include <vector>

#include "core/access.h"
#include "core/hyper/problems.h"
#include "ops/checks.h"
#include "ops/dispatch.h"

namespace blockscale::hyper {
namespace {

// Checks a call's operands one by one, and then that none overlaps one that is written.
class Operands {
 public:
  Operands(const char* operation, const Context& context, const MatrixView& streams)
      : checks_(operation, context),
        streams_(streams),
        tokens_(streams.rows),
        width_(streams.columns / kStreams) {
    checks_.require(width_ > 0 && streams.columns % (int64_t{kStreams} * kColumnStep) == 0,
                    "streams must have 4 D columns, with D a positive multiple of ", kColumnStep,
                    ", got ", streams.columns);
    matrix("streams", streams, DType::kBFloat16, {tokens_, streams.columns});
  }

  void add(const Update& update) {
    matrix("y", update.y, DType::kBFloat16, {tokens_, width_});
    add(update.gates, "post", "comb");
    const bool is_in_place = update.out.data == streams_.data &&
                             (tokens_ <= 1 || update.out.row_stride == streams_.row_stride);
    if (is_in_place) places_.erase(places_.begin());
    matrix("out", update.out, DType::kBFloat16, {tokens_, streams_.columns});
  }

  void add(const Mixer& mixer, int mixes) {
    matrix("fn", mixer.fn, DType::kFloat32, {mixes, streams_.columns});
    floats("scale", mixer.scale, mixes == kMixes ? 3 : 1);
    floats("base", mixer.base, mixes);
    if (mixer.norm_weight.data != nullptr) {
      matrix("norm_weight", mixer.norm_weight, mixer.norm_weight.dtype, {1, width_});
    }
    checks_.require(mixer.iterations > 0 && mixer.iterations <= kMaxIterations,
                    "iterations must be from 1 to ", kMaxIterations, ", got ", mixer.iterations);
    for (const auto& [name, eps] : {std::pair{"eps", mixer.eps}, {"norm_eps", mixer.norm_eps}})
      checks_.require(is_finite(eps) && eps >= 0, name, " must be finite and not negative, got ",
                      eps);
  }

  void add(const Input& input) {
    matrix("x", input.x, DType::kBFloat16, {tokens_, width_});
    const MutableFp8View& fp8 = input.fp8;
    if (fp8.codes == nullptr) return;
    checks_.has_shape("fp8", fp8, tokens_, width_);
    checks_.view("fp8", fp8);
    checks_.require(fp8.block_rows == 1 && fp8.block_columns == 128 &&
                        fp8.scale_type == ScaleType::kFloat32 && fp8.global_scale.data == nullptr,
                    "fp8 must have blocks of 1 x 128, float32 scales and no global scale");
    checks_.require(is_aligned(fp8.codes, 16) && (tokens_ <= 1 || fp8.code_row_stride % 16 == 0),
                    "fp8 must have rows that are aligned to 16 bytes");
    const Extent codes = grid_extent(fp8.codes, 1, {{tokens_, fp8.code_row_stride}, {width_, 1}});
    const Extent scales = grid_extent(
        fp8.scales, sizeof(float),
        {{tokens_, fp8.scale_row_stride}, {ceil_div(width_, 128), fp8.scale_column_stride}});
    places_.push_back({"fp8's codes", codes, true});
    places_.push_back({"fp8's scales", scales, true});
  }

  template <Access kAccess>
  void add(const BasicGates<kAccess>& gates, const char* post_name, const char* comb_name) {
    floats(post_name, gates.post, tokens_ * kStreams);
    floats(comb_name, gates.comb, tokens_ * kStreams * kStreams);
  }

  template <class Problem>
  void run(const Context& context, const Problem& problem) const {
    for (const Place& written : places_) {
      for (const Place& other : places_) {
        checks_.require(
            !written.is_written || &written == &other || !written.extent.overlaps(other.extent),
            written.name, " must not overlap ", other.name);
      }
    }
    if (tokens_ > 0) dispatch(context, problem);
  }

 private:
  struct Place {
    const char* name;
    Extent extent;
    bool is_written;
  };

  template <Access kAccess>
  void matrix(const char* name, const BasicMatrixView<kAccess>& view, DType dtype, Shape shape) {
    checks_.view(name, view);
    checks_.has_shape(name, view, shape.rows, shape.columns);
    checks_.require(view.dtype == dtype, name, " must be ",
                    dtype == DType::kFloat32 ? "float32" : "bfloat16");
    checks_.require(view.rows == 0 || rows_are_aligned(view, 16), name,
                    " must have rows that are aligned to 16 bytes");
    const MatrixView read = {view.data, view.dtype, view.rows, view.columns, view.row_stride};
    places_.push_back({name, extent(read), kAccess == Access::kWrite});
  }

  template <class Float>
  void floats(const char* name, Float* data, int64_t count) {
    checks_.memory(name, data, count, sizeof(float));
    places_.push_back({name, extent(data, count, sizeof(float)), !std::is_const_v<Float>});
  }

  Checks checks_;
  MatrixView streams_;
  int64_t tokens_;
  int64_t width_;
  std::vector<Place> places_;
};

}  // namespace

void pre(const Context& context, const MatrixView& streams, const Mixer& mixer, const Input& input,
         const MutableGates& gates) {
  Operands operands("hyper.pre", context, streams);
  operands.add(mixer, kMixes);
  operands.add(input);
  operands.add(gates, "post", "comb");
  operands.run(context, CollapseProblem{streams, {}, mixer, input, gates});
}

void post(const Context& context, const MatrixView& streams, const Update& update) {
  Operands operands("hyper.post", context, streams);
  operands.add(update);
  operands.run(context, PostProblem{streams, update});
}

void post_pre(const Context& context, const MatrixView& streams, const Update& update,
              const Mixer& mixer, const Input& input, const MutableGates& gates) {
  Operands operands("hyper.post_pre", context, streams);
  operands.add(update);
  operands.add(mixer, kMixes);
  operands.add(input);
  operands.add(gates, "the new post", "the new comb");
  operands.run(context, CollapseProblem{streams, update, mixer, input, gates});
}

void head(const Context& context, const MatrixView& streams, const Mixer& mixer,
          const Input& input) {
  Operands operands("hyper.head", context, streams);
  operands.add(mixer, kStreams);
  operands.add(input);
  operands.run(context, CollapseProblem{streams, {}, mixer, input, {}});
}

}  // namespace blockscale::hyper
