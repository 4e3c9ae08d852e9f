// A deployed model's weights, as a safetensors file.
#pragma once

#include <map>
#include <set>

#include "client/deploy/module.h"
#include "support/os/draft_file.h"

namespace sol::deploy {

// A module's weights and the initial values of its state, with one copy of each that several plans read.
class SharedWeights {
 public:
  // The module must outlive this.
  SharedWeights(const Module& module, const std::set<const Tensor*>& omitted);

  const std::vector<Tensor>& tensors() const { return tensors_; }
  bool has(const Tensor& weight) const { return numbers_.contains(&weight); }
  // The position in tensors() of one of the module's own.
  int64_t numberOf(const Tensor& weight) const { return numbers_.at(&weight); }

 private:
  // `own` is the number of the first tensor that the same plan has added.
  void add(const Tensor& weight, int64_t own);

  std::vector<Tensor> tensors_;
  std::map<const Tensor*, int64_t> numbers_;
  std::map<uint64_t, std::vector<int64_t>> byChecksum_;
};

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
