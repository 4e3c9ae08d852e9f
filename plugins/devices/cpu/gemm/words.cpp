#include "plugins/devices/cpu/gemm/words.h"
#include <utility>

namespace sol::cpu {
namespace {

using ir::loop::Factors;

Value bitsOf(Value x) { return bitcast(x, DType::U32); }
Value evenOf(Value pair) { return bitcast(bitsOf(pair) << 16, DType::F32); }
Value oddOf(Value pair) { return bitcast(bitsOf(pair) >> 16 << 16, DType::F32); }

template <Factors kFactors>
Value dotOf(Value input, Value weights, Value sum) {
  return dot(kFactors, input, weights, sum);
}

Value emulatedPairs(Value a, Value b, Value sum) { return fma(evenOf(a), evenOf(b), fma(oddOf(a), oddOf(b), sum)); }

Value signedDot(Value input, Value weights, Value sum) {
  return dot(Factors::SignedBytes, compute(Op::Xor, {input, input.builder->integer(DType::I32, 0x80808080)}), weights,
             sum);
}

// With a K that may be odd, both operands are packed, which completes their last pairs with zeros. B must then be easy
// to pack, which it is not if it lies in blocks already.
bool canBePaired(const Contraction& contraction, int lanes) {
  if (contraction.channels() % 2 == 0) return true;
  return contraction.node().op == Op::Matmul &&
         (contraction.weightsLieAlongN(lanes) || contraction.weightsLieAlongChannels(lanes));
}

}  // namespace

Words::Words(const Contraction& contraction, const Machine& machine) {
  if (contraction.node().type.dtype == DType::I32) {
    together = 4;
    parts = machine.bytes == nullptr ? 2 : 1;
    isBiased = machine.bytes != nullptr && !machine.bytes->mixesSigns;
    multiplyAdd = parts == 2 ? dotOf<Factors::Shorts> : isBiased ? signedDot : dotOf<Factors::MixedBytes>;
  } else if (const Words paired = pairsOf(contraction, machine);
             paired.arePairs() && canBePaired(contraction, machine.isa.lanes)) {
    *this = paired;
  }
}

Words Words::pairsOf(const Contraction& contraction, const Machine& machine) {
  const auto holds = [&](int operand) {
    return holdsBFloat(contraction.kernel(), contraction.node().operands[operand]);
  };
  return machine.pairsBFloat && holds(0) && holds(1) ? pairs(machine.isa) : Words();
}

Words Words::pairs(const Isa& isa) {
  Words words;
  words.together = 2;
  words.multiplyAdd = isa.withBFloat.empty() ? emulatedPairs : dotOf<Factors::BFloats>;
  return words;
}

ir::loop::Address Words::inWords(ir::loop::Address first) const {
  first.array.dtype = areBytes() ? DType::I32 : DType::F32;
  first.array.elements = first.array.elements / together;
  first.offset = first.offset / together;
  return first;
}

std::optional<ir::loop::Address> Words::addressOf(const std::optional<ir::loop::Address>& first,
                                                  const std::optional<ir::loop::Address>& last) const {
  if (!first || !last || last->offset - first->offset != together - 1 || first->offset % together != 0)
    return std::nullopt;
  const bool fits = areBytes() ? first->array.elements % together == 0 : first->array.dtype == DType::BF16;
  return fits ? std::optional(inWords(*first)) : std::nullopt;
}

Value Words::wordAt(Builder& b, const Size& word, const Size& channels,
                    const std::function<Value(const Size& channel)>& element) const {
  if (together == 1) return element(word);
  const Value even = element(word * 2);
  if (channels % 2 == 0) return pairOf(even, element(word * 2 + 1));
  const Value odd = element(b.name(min(word * 2 + 1, channels - 1), channels));
  return pairOf(even, select(b.less(word * 2 + 1, channels), odd, b.real(0)));
}

std::vector<Value> Words::partsOfInput(Value word) const {
  if (parts == 1) return {word};
  const Value mask = word.builder->integer(DType::I32, 0x00ff00ff);
  return {word & mask, word >> 8 & mask};
}

std::vector<Value> Words::partsOfWeights(Value word) const {
  if (parts == 1) return {word};
  const Value shorts = regrouped(word, DType::I16);
  return {regrouped(shorts << 8 >> 8, DType::I32), regrouped(shorts >> 8, DType::I32)};
}

Value pairOf(Value even, Value odd) { return bitcast(bitsOf(even) >> 16 | bitsOf(odd), DType::F32); }

Value pairsFrom(Builder& b, const Size& first, const Size& channels, int lanes,
                const std::function<Value(const Size& channel, const Lanes& lanes)>& elements, bool inside) {
  const Size channel = b.consecutive(first, channels, 2 * lanes);
  const auto paired = [&](const Lanes& active) {
    return regrouped(cast(bitsOf(splat(elements(channel, active), 2 * lanes)) >> 16, DType::U16), DType::F32);
  };
  if (inside) return paired({2 * lanes});
  const Value pairs = b.variable(splat(b.real(0), lanes));
  b.ifLess(
      first + 2 * lanes - 1, channels, [&] { b.assign(pairs, paired({2 * lanes})); },
      [&] { b.assign(pairs, paired({2 * lanes, b.less(channel, channels)})); });
  return b.read(pairs);
}

Value wordOf(const std::vector<Value>& bytes) {
  Value word = bytes.front().builder->integer(DType::I32, 0);
  for (int shift = 0; const Value byte : bytes)
    word = word | cast(cast(byte, DType::U8), DType::I32) << std::exchange(shift, shift + 8);
  return word;
}

}  // namespace sol::cpu
