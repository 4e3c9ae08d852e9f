import enum


class Determinism(enum.IntFlag):
    """The liberties that a device may take with a network's arithmetic. One that gains nothing by them takes none."""

    PRECISE = 0
    GEMM_TF32 = 1  # Matrix products may round their float32 operands to TF32,
    GEMM_BF16 = 2  # to bfloat16,
    GEMM_FP16 = 4  # or to float16.
    Conv_TF32 = 8
    Conv_NonDeterministic = 16  # Sums may be taken in an order that changes from run to run.
    Conv_NoTextureMemory = 32  # The one flag that forbids: convolutions do not use a GPU's image textures.
