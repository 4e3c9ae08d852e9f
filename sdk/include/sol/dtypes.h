/* SOL's element types, in the order of their numbers. Stored data has those numbers, so the table only grows at its
 * end.
 *
 * A row has the enumerator, the name in the IR, the name that frameworks use, DLPack's type code, and the bytes.
 */
#ifndef SOL_DTYPES_H
#define SOL_DTYPES_H

enum { SOL_CODE_INT = 0, SOL_CODE_UINT = 1, SOL_CODE_FLOAT = 2, SOL_CODE_BFLOAT = 4, SOL_CODE_BOOL = 6 };

#define SOL_DTYPES(ROW)                             \
  ROW(Bool, "bool", "bool", SOL_CODE_BOOL, 1)       \
  ROW(U8, "u8", "uint8", SOL_CODE_UINT, 1)          \
  ROW(I32, "i32", "int32", SOL_CODE_INT, 4)         \
  ROW(I64, "i64", "int64", SOL_CODE_INT, 8)         \
  ROW(F32, "f32", "float32", SOL_CODE_FLOAT, 4)     \
  ROW(I8, "i8", "int8", SOL_CODE_INT, 1)            \
  ROW(I16, "i16", "int16", SOL_CODE_INT, 2)         \
  ROW(U16, "u16", "uint16", SOL_CODE_UINT, 2)       \
  ROW(U32, "u32", "uint32", SOL_CODE_UINT, 4)       \
  ROW(U64, "u64", "uint64", SOL_CODE_UINT, 8)       \
  ROW(F16, "f16", "float16", SOL_CODE_FLOAT, 2)     \
  ROW(BF16, "bf16", "bfloat16", SOL_CODE_BFLOAT, 2) \
  ROW(F64, "f64", "float64", SOL_CODE_FLOAT, 8)

#endif
