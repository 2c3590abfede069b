// The operator of prenorm_linear.
#include "tensors.h"

namespace blockscale::bindings {
namespace {

void prenorm_op(const Tensor& products, const Tensor& squares, const Tensor& x,
                const Tensor& weight, std::int64_t splits) {
  const Call call("prenorm_linear", x);
  PrenormArguments arguments{.x = read_only(call.matrix("x", x)),
                             .weight = read_only(call.matrix("weight", weight)),
                             .splits = splits};
  call.require(splits > 0 && splits <= kMaxPrenormSplits, "products", "have from 1 to 4096 splits",
               products);
  const std::int64_t count = splits * arguments.x.rows;
  arguments.squares =
      static_cast<float*>(call.contiguous("squares", squares, ScalarType::Float, count));
  arguments.products = static_cast<float*>(
      call.contiguous("products", products, ScalarType::Float, count * arguments.weight.rows));
  prenorm_linear(call.context(), arguments);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def(
      "prenorm_linear(Tensor(a!) products, Tensor(b!) squares, Tensor x, Tensor weight,"
      " SymInt splits) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("prenorm_linear", TORCH_BOX(&prenorm_op));
}

}  // namespace blockscale::bindings
