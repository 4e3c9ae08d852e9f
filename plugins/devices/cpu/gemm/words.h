// Several consecutive channels in one 32-bit word, for the processors' dot-product instructions: two bfloat16, or four
// bytes. A word is carried as an element of the kernel's working dtype, so the code that packs and loads floats moves
// words too, and a contraction of words is one with fewer channels.
#pragma once

#include <optional>

#include "plugins/devices/cpu/gemm/contraction.h"

namespace sol::cpu {

struct Words {
  // One float for each word.
  Words() = default;
  Words(const Contraction& contraction, const Machine& machine);
  // Pairs if both operands hold bfloat16 and the machine multiplies those, for a kernel that makes the pairs itself.
  static Words pairsOf(const Contraction& contraction, const Machine& machine);
  // Of bfloat16.
  static Words pairs(const Isa& isa);

  bool arePairs() const { return together == 2; }
  bool areBytes() const { return together == 4; }
  // Of the input and the weights. The last word of the input is filled up with zeros.
  Size countFor(const Size& channels) const { return ceilDiv(channels, together); }
  // The word that starts at the first address, given those of its first and last channel. Nothing unless its channels
  // are adjacent, and it is aligned.
  std::optional<ir::loop::Address> addressOf(const std::optional<ir::loop::Address>& first,
                                             const std::optional<ir::loop::Address>& last) const;
  // Where a word lies in an array of words, given where its first channel does.
  ir::loop::Address inWords(ir::loop::Address first) const;

  // Makes word number `word` of floats, from the `element` of each of its channels. There are `channels` in all.
  Value wordAt(Builder& b, const Size& word, const Size& channels,
               const std::function<Value(const Size& channel)>& element) const;

  // The `parts` that scratch memory has for one word.
  std::vector<Value> partsOfInput(Value word) const;
  std::vector<Value> partsOfWeights(Value word) const;

  int together = 1;
  // 2 if a word of bytes is multiplied as two words of 16-bit integers: its even bytes, and its odd ones.
  int parts = 1;
  // Of an input's word, a word of weights, and the sum so far.
  Value (*multiplyAdd)(Value, Value, Value) = ir::loop::fma;
  // Whether that takes 128 off each byte of the input. It then adds to a sum what it makes of an input of zeros.
  bool isBiased = false;
};

// Makes a word of two bfloat16 numbers that have been widened to float32, or of four bytes.
Value pairOf(Value even, Value odd);
Value wordOf(const std::vector<Value>& bytes);

// A vector of `lanes` pairs, from one of twice as many `elements`: the channels from `first` on, out of `channels`.
// `elements` must yield zero in masked lanes. With `inside`, the caller knows that all those channels exist.
Value pairsFrom(Builder& b, const Size& first, const Size& channels, int lanes,
                const std::function<Value(const Size& channel, const Lanes& lanes)>& elements, bool inside = false);

}  // namespace sol::cpu
