#pragma once

#include "plugins/devices/cpu/gemm/words.h"

namespace sol::cpu {

// Operand B (the weights), for kernels whose vector lanes run along N. Weights that already lie in blocks of N, as
// prepacked ones do, are read in place. So are rows along N, if each vector is a whole cache line. Others are packed in
// blocks at the start of scratch memory, a cache block at a time.
class PackedB {
 public:
  // Where a cache block starts. It spans some vectors of N, and some channels with all their taps.
  struct CacheBlock {
    Size batch;
    Size firstVector;
    Size firstChannel;
  };

  // A cache block has at most `vectors` and `channels`. Those count `words`, and a Reader's count their parts.
  PackedB(const Contraction& contraction, int lanes, const Words& words, int64_t vectors, int64_t channels);

  static bool lieInBlocks(const Contraction& contraction, int lanes, const Words& words);
  // Whether B is read in place although each step along K goes to another row.
  static bool isReadInRows(const Contraction& contraction, int lanes, const Words& words);

  Size scratchFloats() const { return inPlace_ ? 0 : vectors_ * stride_; }

  // Packs a cache block, unless B is read in place. Vectors past the end of N repeat the last one.
  void fetch(Builder& b, const CacheBlock& cacheBlock, const Size& vectors, const Size& channels) const;
  // Loads one vector of B for a channel and a tap. `vector` and `channel` count from the cache block's first.
  using Reader = std::function<Value(const Size& channel, const Shape& tap)>;
  Reader reader(Builder& b, const CacheBlock& cacheBlock, const Size& vector) const;

  // How many cache lines one channel of that many vectors takes, before it is packed.
  double linesPerChannel(int vectors) const;
  // Prefetches `count` of those lines, from number `line` of a cache block on. If the block may be narrower than the
  // widest, `vectors` says how many it has.
  void prefetch(Builder& b, const CacheBlock& cacheBlock, const Size& line, const Size& count,
                const std::optional<Size>& vectors = {}) const;

 private:
  // Whether the plan itself has packed a small B, as it does before a loop. It is then in the cache already.
  bool isFresh() const;
  // Whether a cache block has a short run of each row of B, which may touch one more cache line than it fills.
  bool mayStraddle() const;
  // The position along N at which a vector starts. Vectors past the end give the last one's.
  Size featureOf(Builder& b, const Size& vector) const;
  // Packs B that is contiguous along N.
  void copy(Builder& b, const CacheBlock& cacheBlock, const Size& vectors, const Size& channels) const;
  // These transpose B. The last is for pairs without a window. The others count single channels, never pairs.
  void turn(Builder& b, const CacheBlock& cacheBlock, const Size& vector, const Size& channels) const;
  void turnTaps(Builder& b, const CacheBlock& cacheBlock, const Size& vector, const Size& channels) const;
  void turnPairs(Builder& b, const CacheBlock& cacheBlock, const Size& vector, const Size& pairs) const;
  void copyBytes(Builder& b, const CacheBlock& cacheBlock, const Size& vectors, const Size& channels) const;
  void turnBytes(Builder& b, const CacheBlock& cacheBlock, const Size& vector, const Size& channels) const;
  void storeWord(Builder& b, const Size& vector, const Size& channel, const Size& tap, Value word) const;
  Reader readerOfBlocks(Builder& b, const CacheBlock& cacheBlock, const Size& vector) const;
  void pairUp(Builder& b, const Size& vectors, const Size& pairs) const;

  const Contraction& c_;
  int lanes_;
  Words words_;
  int together_;
  int64_t vectors_;
  int64_t channels_;
  int64_t taps_;
  bool pairsLate_;  // Whether single channels are packed first, and then paired up.
  int64_t stride_;  // From one packed vector's weights to the next's.
  bool inBlocks_;
  bool inPlace_;
};

}  // namespace sol::cpu
