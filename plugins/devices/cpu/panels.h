#pragma once

#include "plugins/devices/cpu/product.h"

namespace sol::cpu {

// A product's weights for lanes that run over its rows, the features. Weights that lie in blocks of features are read
// in place. Others are packed that way into scratch memory, a portion at a time.
class Panels {
 public:
  // Some vectors of features, and some channels with all their taps.
  struct Portion {
    Size batch;
    Size firstVector;
    Size firstChannel;
  };

  // A portion has at most `vectors` and `channels`. If they are `paired`, each channel is a pair of the product's.
  Panels(const Product& product, int lanes, bool paired, int64_t vectors, int64_t channels, Size scratch);

  static bool lieInBlocks(const Product& product, int lanes, bool paired);
  Size scratchFloats() const { return inPlace_ ? 0 : vectors_ * stride_; }

  // Vectors past the last feature repeat it.
  void fetch(Builder& b, const Portion& portion, const Size& vectors, const Size& channels) const;
  // `vector` and `channel` count from the portion's first. The result reads it for each channel and tap.
  using Reader = std::function<Value(const Size& channel, const Shape& tap)>;
  Reader reader(Builder& b, const Portion& portion, const Size& vector) const;

  // The cache lines that one channel of `vectors` takes where the weights lie.
  double linesPerChannel(int vectors) const;
  // Fetches `count` of those lines, from number `line` of a portion on.
  void prefetch(Builder& b, const Portion& portion, const Size& line, const Size& count) const;

 private:
  // The first feature of a vector, which stops at the last vector.
  Size featureOf(Builder& b, const Size& vector) const;
  // These two count the product's own channels.
  void copy(Builder& b, const Portion& portion, const Size& vectors, const Size& channels) const;
  void turn(Builder& b, const Portion& portion, const Size& vector, const Size& channels) const;
  void pairUp(Builder& b, const Size& vectors, const Size& pairs) const;

  const Product& p_;
  int lanes_;
  int together_;  // The product's channels in each of these.
  int64_t vectors_;
  int64_t channels_;
  int64_t taps_;
  int64_t stride_;  // From one packed vector's weights to the next's.
  Size scratch_;
  bool inPlace_;
};

}  // namespace sol::cpu
