// Brings a matrix product's x into a form that the GEMM kernels read.
#pragma once

#include "core/gemm/linear.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu {

// `out` is the first of a contiguous stack, aligned to 16 bytes. Masked rows are skipped.

// From floats or FP4 to bfloat16. Global scales are left out.
void widen(const Stream& stream, const LinearProblem& problem, const MutableMatrixView& out);

// From floats to FP8.
void quantize_input(const Stream& stream, const LinearProblem& problem, const MutableFp8View& out);

// From one matrix of floats to its RMSNorm in bfloat16.
void normalize_input(const Stream& stream, const MatrixView& x, const InputNorm& norm,
                     const MutableMatrixView& out);

// Likewise, and on to FP8 in blocks of 128 columns.
void normalize_input(const Stream& stream, const MatrixView& x, const InputNorm& norm,
                     const MutableFp8View& out);

}  // namespace blockscale::gpu
