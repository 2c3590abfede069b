// The hyper-connections' operators. Streams come as matrices [T, 4 D].
#include <algorithm>

#include "tensors.h"

namespace blockscale::bindings {
namespace {

using hyper::kStreams;

float* floats(const Call& call, const char* name, const Tensor& tensor, std::int64_t count) {
  return static_cast<float*>(call.contiguous(name, tensor, ScalarType::Float, count));
}

template <class Gates>
Gates make_gates(const Call& call, const Tensor& post, const Tensor& comb, std::int64_t tokens) {
  return {floats(call, "post", post, tokens * kStreams),
          floats(call, "comb", comb, tokens * kStreams * kStreams)};
}

hyper::Update make_update(const Call& call, const Tensor& out, const Tensor& y, const Tensor& post,
                          const Tensor& comb) {
  const MatrixView rows = read_only(call.matrix("y", y));
  return {rows, make_gates<hyper::Gates>(call, post, comb, rows.rows), call.matrix("out", out)};
}

hyper::Input make_input(const Call& call, const Tensor& x, const OptionalTensor& codes,
                        const OptionalTensor& scales) {
  return {call.matrix("x", x),
          codes && scales ? call.fp8("fp8", codes, scales, {1, 128, 1}) : MutableFp8View{}};
}

hyper::Mixer make_mixer(const Call& call, const Tensor& fn, const Tensor& scale, const Tensor& base,
                        const OptionalTensor& norm_weight, std::int64_t iterations, double eps,
                        double norm_eps) {
  const MatrixView rows = read_only(call.matrix("fn", fn));
  return {rows,
          floats(call, "scale", scale, rows.rows == kStreams ? 1 : 3),
          floats(call, "base", base, rows.rows),
          read_only(call.row("norm_weight", norm_weight)),
          static_cast<int>(std::clamp<std::int64_t>(iterations, 0, hyper::kMaxIterations + 1)),
          static_cast<float>(eps),
          static_cast<float>(norm_eps)};
}

void pre_op(const Tensor& post, const Tensor& comb, const Tensor& x, const OptionalTensor& codes,
            const OptionalTensor& scales, const Tensor& streams, const Tensor& fn,
            const Tensor& scale, const Tensor& base, const OptionalTensor& norm_weight,
            std::int64_t iterations, double eps, double norm_eps, bool constant_weights) {
  const Call call("hyper.pre", streams, constant_weights);
  const MatrixView rows = read_only(call.matrix("streams", streams));
  hyper::pre(call.context(), rows,
             make_mixer(call, fn, scale, base, norm_weight, iterations, eps, norm_eps),
             make_input(call, x, codes, scales),
             make_gates<hyper::MutableGates>(call, post, comb, rows.rows));
}

void post_op(const Tensor& out, const Tensor& y, const Tensor& streams, const Tensor& post,
             const Tensor& comb) {
  const Call call("hyper.post", streams);
  hyper::post(call.context(), read_only(call.matrix("streams", streams)),
              make_update(call, out, y, post, comb));
}

void post_pre_op(const Tensor& new_post, const Tensor& new_comb, const Tensor& x,
                 const OptionalTensor& codes, const OptionalTensor& scales, const Tensor& out,
                 const Tensor& y, const Tensor& streams, const Tensor& post, const Tensor& comb,
                 const Tensor& fn, const Tensor& scale, const Tensor& base,
                 const OptionalTensor& norm_weight, std::int64_t iterations, double eps,
                 double norm_eps, bool constant_weights) {
  const Call call("hyper.post_pre", streams, constant_weights);
  const MatrixView rows = read_only(call.matrix("streams", streams));
  hyper::post_pre(call.context(), rows, make_update(call, out, y, post, comb),
                  make_mixer(call, fn, scale, base, norm_weight, iterations, eps, norm_eps),
                  make_input(call, x, codes, scales),
                  make_gates<hyper::MutableGates>(call, new_post, new_comb, rows.rows));
}

void head_op(const Tensor& x, const Tensor& streams, const Tensor& fn, const Tensor& scale,
             const Tensor& base, const OptionalTensor& norm_weight, std::int64_t iterations,
             double eps, double norm_eps, bool constant_weights) {
  const Call call("hyper.head", streams, constant_weights);
  hyper::head(call.context(), read_only(call.matrix("streams", streams)),
              make_mixer(call, fn, scale, base, norm_weight, iterations, eps, norm_eps),
              {call.matrix("x", x)});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  const std::string results =
      "Tensor(a!) new_post, Tensor(b!) new_comb, Tensor(c!) x, Tensor(d!)? codes,"
      " Tensor(e!)? scales, ";
  const std::string update = "Tensor(f!) out, Tensor y, Tensor streams, Tensor post, Tensor comb";
  const std::string mixer =
      ", Tensor fn, Tensor scale, Tensor base, Tensor? norm_weight, SymInt iterations, float eps,"
      " float norm_eps, bool constant_weights";
  library.def(("hyper_pre(" + results + "Tensor streams" + mixer + ") -> ()").c_str());
  library.def(("hyper_post(" + update + ") -> ()").c_str());
  library.def(("hyper_post_pre(" + results + update + mixer + ") -> ()").c_str());
  library.def(("hyper_head(Tensor(a!) x, Tensor streams" + mixer + ") -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("hyper_pre", TORCH_BOX(&pre_op));
  library.impl("hyper_post", TORCH_BOX(&post_op));
  library.impl("hyper_post_pre", TORCH_BOX(&post_pre_op));
  library.impl("hyper_head", TORCH_BOX(&head_op));
}

}  // namespace blockscale::bindings
