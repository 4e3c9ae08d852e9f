#include "client/deploy/weights.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "runtime/deployed/tables.h"
#include "support/crypto/checksum.h"
#include "support/text/text.h"

namespace sol::deploy {
namespace {

using Json = nlohmann::ordered_json;

std::string safetensorsName(DType dtype) {
  std::string name(nameOf(dtype));
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return name;
}

std::string textOf(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

bool areEqual(const program::Array& a, const program::Array& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  return a.data.get() == b.data.get() || a.bytes() == 0 || std::memcmp(a.data.get(), b.data.get(), a.bytes()) == 0;
}

}  // namespace

SharedWeights::SharedWeights(const Module& module, const std::set<const Tensor*>& omitted) {
  for (const FrozenModel* plan : module.plans()) {
    const int64_t own = std::ssize(tensors_);
    for (const Tensor& weight : plan->weights) {
      if (!omitted.contains(&weight)) add(weight, own);
    }
  }
  for (const StateTensor& tensor : module.state) {
    if (tensor.initial.array.data) add(tensor.initial, 0);
  }
}

// Equal weights of one plan stay apart if their names differ, so that the file lists all that the model has.
void SharedWeights::add(const Tensor& weight, int64_t own) {
  std::vector<int64_t>& alike = byChecksum_[XXH3_64bits(weight.array.data.get(), weight.array.bytes())];
  const auto isEqual = [&](int64_t number) { return areEqual(tensors_[number].array, weight.array); };
  auto found = std::ranges::find_if(
      alike, [&](int64_t number) { return tensors_[number].name == weight.name && isEqual(number); });
  if (found == alike.end())
    found = std::ranges::find_if(alike, [&](int64_t number) { return number < own && isEqual(number); });
  if (found == alike.end()) {
    found = alike.insert(alike.end(), std::ssize(tensors_));
    tensors_.push_back(weight);
  }
  numbers_[&weight] = *found;
}

WeightsFile::WeightsFile(const std::string& model, const std::vector<Tensor>& weights) : entries(weights.size()) {
  for (const Tensor& weight : weights) order_.push_back(&weight);
  // The format allows no gaps. With the widest elements first, each tensor is aligned all the same.
  std::ranges::stable_sort(order_, std::greater<>(), [](const Tensor* weight) { return bytesOf(weight->array.dtype); });
  std::set<std::string> taken{textOf("__metadata__")};
  std::string tensors;
  std::string sums;
  for (const Tensor* weight : order_) {
    const program::Array& x = weight->array;
    const size_t number = weight - weights.data();
    std::string name =
        weight->name.empty() ? fmt::format("constant.{}", number) : printable(clipped(weight->name, 1024));
    while (!taken.insert(textOf(name)).second) name += fmt::format(".{}", number);
    entries[number] = {name, bytes, x.bytes(), XXH3_64bits(x.data.get(), x.bytes())};
    const Json about{
        {"dtype", safetensorsName(x.dtype)}, {"shape", x.shape}, {"data_offsets", {bytes, bytes + x.bytes()}}};
    tensors += fmt::format(",{}:{}", textOf(name), textOf(about));
    sums += fmt::format("{} ", entries[number].checksum);
    bytes += x.bytes();
  }
  const Json metadata{{SOL_MODEL_KEY, model},
                      {SOL_FORMAT_KEY, std::to_string(SOL_DEPLOYED_FORMAT)},
                      {SOL_CONTENTS_KEY, checksum(tensors + sums)}};
  header = fmt::format(R"({{"__metadata__":{}{}}})", textOf(metadata), tensors);
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t length = header.size();
  header.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  for (Entry& entry : entries) entry.offset += std::ssize(header);
  bytes += std::ssize(header);
}

void WeightsFile::writeTo(DraftFile& file) const {
  file.write(header);
  for (const Tensor* weight : order_)
    file.write({weight->array.data.get(), static_cast<size_t>(weight->array.bytes())});
}

}  // namespace sol::deploy
