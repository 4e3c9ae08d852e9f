"""sol.Determinism. Pickles of optimized models name this module."""

import enum


class Determinism(enum.IntFlag):
    """Fast-math flags: how far a device may depart from exact float32 arithmetic, where that makes it faster."""

    PRECISE = 0
    GEMM_TF32 = 1  # Matmuls may round their float32 operands to TF32.
    GEMM_BF16 = 2  # Matmuls may round their float32 operands to bfloat16.
    GEMM_FP16 = 4  # Matmuls may round their float32 operands to float16.
    Conv_TF32 = 8  # Convolutions may round their float32 operands to TF32.
    Conv_NonDeterministic = 16  # Sums may be taken in an order that changes from run to run.
    Conv_NoTextureMemory = 32  # The one flag that forbids: convolutions do not use a GPU's textures.
