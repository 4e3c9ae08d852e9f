// A deployed model's weights, as a safetensors file.
#pragma once

#include "client/deploy/frozen_model.h"
#include "support/os/draft_file.h"

namespace sol::deploy {

struct WeightsFile {
  struct Entry {
    std::string name;  // Unique within the file.
    int64_t offset;    // In the file.
    int64_t bytes;
    uint64_t checksum;
  };

  // `model` is a C identifier. The weights must outlive this.
  WeightsFile(const std::string& model, const std::vector<Tensor>& weights);

  void writeTo(DraftFile& file) const;

  std::string header;  // All bytes before the first tensor.
  std::vector<Entry> entries;
  int64_t bytes = 0;

 private:
  std::vector<const Tensor*> order_;
};

}  // namespace sol::deploy
