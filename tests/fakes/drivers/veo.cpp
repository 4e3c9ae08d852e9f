// VE Offloading on the host, and the vector instructions that the ve plugin's option `emulate` calls. Lanes past the
// vector length get rubbish, so that nothing can rely on them.
#include <dlfcn.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>

namespace {

using Word = uint64_t;
using Arguments = std::array<Word, 2>;

constexpr Word kLanes = 256;
constexpr Word kRubbish = 0xfff7dead0000beef;

Word* at(Word address) { return std::bit_cast<Word*>(address); }

template <class T>
T as(Word word) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<float>(static_cast<uint32_t>(word >> 32U));
  else
    return std::bit_cast<T>(word);
}

template <class T>
Word wordOf(T value) {
  if constexpr (std::is_same_v<T, float>)
    return Word{std::bit_cast<uint32_t>(value)} << 32U;
  else
    return std::bit_cast<Word>(value);
}

template <class Lane>
void fill(Word result, Word length, Lane lane) {
  for (Word i = 0; i < kLanes; ++i) at(result)[i] = i < length ? wordOf(lane(i)) : kRubbish;
}

// Negative, zero or positive, or NaN if they have no order.
template <class T, class Result = T>
Result order(T x, T y) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isunordered(x, y)) return NAN;
  }
  return static_cast<Result>(x < y ? -1 : x > y ? 1 : 0);
}

// The card refuses a misaligned access.
template <class T>
T* element(Word address) {
  if (address % sizeof(T) != 0) std::abort();
  return std::bit_cast<T*>(address);
}

std::map<Word, size_t>& allocations() {
  static std::map<Word, size_t> all;
  return all;
}

int copy(void* to, const void* from, Word address, size_t bytes) {
  auto block = allocations().upper_bound(address);
  if (block == allocations().begin()) return -1;
  --block;
  if (address + bytes > block->first + block->second) return -1;
  std::memcpy(to, from, bytes);
  return 0;
}

Word lastResult = 0;
char handle = 0;

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define UNARY(name, T, expression)                         \
  void ve_##name##_vvl(Word result, Word a, Word length) { \
    fill(result, length, [&](Word i) {                     \
      const T x = as<T>(at(a)[i]);                         \
      return expression;                                   \
    });                                                    \
  }
#define BINARY(name, T, expression)                                 \
  void ve_##name##_vvvl(Word result, Word a, Word b, Word length) { \
    fill(result, length, [&](Word i) {                              \
      const T x = as<T>(at(a)[i]);                                  \
      const T y = as<T>(at(b)[i]);                                  \
      return expression;                                            \
    });                                                             \
  }
#define SHIFT(name, T, sign)                                                 \
  BINARY(name, T, x sign(y & 63))                                            \
  void ve_##name##_vvsl(Word result, Word a, Word bits, Word length) {       \
    fill(result, length, [&](Word i) { return as<T>(at(a)[i]) sign bits; }); \
  }
#define MASK(name, T, sign)                                                     \
  void ve_vfmk##name##_mvl(Word result, Word a, Word length) {                  \
    fill(result, length, [&](Word i) { return Word{as<T>(at(a)[i]) sign 0}; }); \
  }
#define MASKS(width, T) MASK(width##eq, T, ==) MASK(width##lt, T, <) MASK(width##le, T, <=)
#define FUSED(width, T)                                                                                          \
  void ve_vfmad##width##_vvvvl(Word result, Word sum, Word a, Word b, Word length) {                             \
    fill(result, length, [&](Word i) { return std::fma(as<T>(at(a)[i]), as<T>(at(b)[i]), as<T>(at(sum)[i])); }); \
  }
#define REALS(width, T)                 \
  BINARY(vfadd##width, T, x + y)        \
  BINARY(vfsub##width, T, x - y)        \
  BINARY(vfmul##width, T, (x * y))      \
  BINARY(vfdiv##width, T, x / y)        \
  BINARY(vfcmp##width, T, order(x, y))  \
  UNARY(vfsqrt##width, T, std::sqrt(x)) \
  MASKS(width, T) FUSED(width, T)
#define LOADS(part, T, Wide)                                                                                   \
  void ve_vld##part##_vssl(Word result, Word stride, Word start, Word length) {                                \
    fill(result, length, [&](Word i) { return Wide{*element<T>(start + i * stride)}; });                       \
  }                                                                                                            \
  void ve_vgt##part##_vvssl(Word result, Word addresses, Word, Word, Word length) {                            \
    fill(result, length, [&](Word i) { return Wide{*element<T>(at(addresses)[i])}; });                         \
  }                                                                                                            \
  void ve_vgt##part##_vvssmvl(Word result, Word addresses, Word, Word, Word mask, Word old, Word length) {     \
    fill(result, length,                                                                                       \
         [&](Word i) { return at(mask)[i] != 0 ? wordOf(Wide{*element<T>(at(addresses)[i])}) : at(old)[i]; }); \
  }
#define STORES(part, T, shift)                                                                   \
  void ve_vst##part##_vssml(Word, Word a, Word stride, Word start, Word mask, Word length) {     \
    for (Word i = 0; i < length; ++i) {                                                          \
      if (mask == 0 || at(mask)[i] != 0) *element<T>(start + i * stride) = at(a)[i] >> shift;    \
    }                                                                                            \
  }                                                                                              \
  void ve_vsc##part##_vvssml(Word, Word a, Word addresses, Word, Word, Word mask, Word length) { \
    for (Word i = 0; i < length; ++i) {                                                          \
      if (mask == 0 || at(mask)[i] != 0) *element<T>(at(addresses)[i]) = at(a)[i] >> shift;      \
    }                                                                                            \
  }                                                                                              \
  void ve_vst##part##_vssl(Word, Word a, Word stride, Word start, Word length) {                 \
    ve_vst##part##_vssml(0, a, stride, start, 0, length);                                        \
  }                                                                                              \
  void ve_vsc##part##_vvssl(Word, Word a, Word addresses, Word, Word, Word length) {             \
    ve_vsc##part##_vvssml(0, a, addresses, 0, 0, 0, length);                                     \
  }
// NOLINTEND(bugprone-macro-parentheses)

extern "C" {

// clang-format off
REALS(s, float) REALS(d, double) MASKS(l, int64_t) MASK(lne, int64_t, !=)
BINARY(vaddul, Word, x + y) BINARY(vsubul, Word, x - y) BINARY(vmulul, Word, x * y)
BINARY(vdivul, Word, x / y) BINARY(vdivsl, int64_t, x / y)
BINARY(vand, Word, x & y) BINARY(vor, Word, x | y) BINARY(vxor, Word, x ^ y)
BINARY(vcmpsl, int64_t, order(x, y)) BINARY(vcmpul, Word, (order<Word, int64_t>(x, y)))
SHIFT(vsll, Word, <<) SHIFT(vsrl, Word, >>) SHIFT(vsral, int64_t, >>)
UNARY(vcvtsd, double, static_cast<float>(x)) UNARY(vcvtds, float, double{x})
UNARY(vcvtdl, int64_t, static_cast<double>(x))
UNARY(vcvtldrz, double, std::fabs(x) < 0x1p63 ? static_cast<int64_t>(x) : INT64_MIN)
LOADS(, Word, Word) LOADS(u, float, float) LOADS(lsx, int32_t, int64_t) LOADS(lzx, uint32_t, Word)
STORES(, Word, 0U) STORES(u, uint32_t, 32U) STORES(l, uint32_t, 0U)
    // clang-format on

    void ve_vbrdl_vsl(Word result, Word value, Word length) {
  fill(result, length, [&](Word) { return value; });
}
void ve_vseq_vl(Word result, Word length) {
  fill(result, length, [](Word i) { return i; });
}
void ve_vmv_vsvl(Word result, Word shift, Word a, Word length) {
  fill(result, length, [&](Word i) { return at(a)[(i + shift) % kLanes]; });
}
void ve_vmrg_vvvml(Word result, Word a, Word b, Word mask, Word length) {
  fill(result, length, [&](Word i) { return at(at(mask)[i] != 0 ? b : a)[i]; });
}
void ve_lvsl_svs(Word result, Word a, Word lane) { *at(result) = at(a)[lane]; }

void* veo_proc_create(int /*node*/) { return &handle; }
void* veo_context_open(void* process) { return process; }
Word veo_load_library(void* /*process*/, const char* path) { return std::bit_cast<Word>(dlopen(path, RTLD_NOW)); }
int veo_unload_library(void* /*process*/, Word library) { return dlclose(at(library)); }
Word veo_get_sym(void* /*process*/, Word library, const char* name) {
  return std::bit_cast<Word>(dlsym(at(library), name));
}

int veo_alloc_mem(void* /*process*/, Word* address, size_t bytes) {
  *address = std::bit_cast<Word>(std::malloc(bytes));
  allocations()[*address] = bytes;
  return 0;
}

int veo_free_mem(void* /*process*/, Word address) {
  if (allocations().erase(address) == 0) std::abort();
  std::free(at(address));
  return 0;
}

int veo_read_mem(void* /*process*/, void* host, Word address, size_t bytes) {
  return copy(host, at(address), address, bytes);
}
int veo_write_mem(void* /*process*/, Word address, const void* host, size_t bytes) {
  return copy(at(address), host, address, bytes);
}
Arguments* veo_args_alloc() { return new Arguments; }
void veo_args_free(Arguments* arguments) { delete arguments; }

int veo_args_set_u64(Arguments* arguments, int number, Word value) {
  arguments->at(number) = value;
  return 0;
}

Word veo_call_async(void* /*context*/, Word function, Arguments* arguments) {
  lastResult = std::bit_cast<Word (*)(Word, Word)>(function)(arguments->at(0), arguments->at(1));
  return 1;
}

int veo_call_wait_result(void* /*context*/, Word /*request*/, Word* result) {
  *result = lastResult;
  return 0;
}
}
