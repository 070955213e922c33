"""`implicit_gemm_thin`: few channels or filters on tensor cores."""
