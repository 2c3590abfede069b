"""Makes `import deep_gemm` give blockscale's. Only `blockscale run` puts it on the path."""

import importlib
import sys

try:
    for _part in ("", ".utils", ".utils.layout", ".utils.math"):
        sys.modules[f"deep_gemm{_part}"] = importlib.import_module(
            f"blockscale.compat.deep_gemm{_part}"
        )
except (ImportError, OSError) as error:
    # Engines would catch these, and quietly take other kernels.
    raise SystemExit(
        f"blockscale run: {sys.executable} cannot import blockscale: {error}"
    ) from error
