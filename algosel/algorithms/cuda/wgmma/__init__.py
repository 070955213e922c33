"""`implicit_gemm_wgmma`: Hopper's implicit GEMM."""
