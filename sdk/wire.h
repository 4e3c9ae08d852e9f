// Cap'n Proto messages as byte strings.
#pragma once

#include <capnp/message.h>
#include <capnp/serialize.h>

#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "sdk/error.h"

namespace sol {

inline std::string_view viewOf(capnp::Data::Reader data) {
  return {reinterpret_cast<const char*>(data.begin()), data.size()};
}
inline std::string_view viewOf(capnp::Text::Reader text) { return {text.begin(), text.size()}; }
inline capnp::Data::Reader dataOf(std::string_view bytes) {
  return {reinterpret_cast<const kj::byte*>(bytes.data()), bytes.size()};
}

template <class T, class List>
std::vector<T> vectorOf(const List& list) {
  std::vector<T> items;
  items.reserve(list.size());
  for (auto item : list) items.emplace_back(item);
  return items;
}

inline std::vector<std::string_view> viewsOf(capnp::List<capnp::Data>::Reader list) {
  std::vector<std::string_view> views;
  views.reserve(list.size());
  for (const auto data : list) views.push_back(viewOf(data));
  return views;
}

// Fills a list that was made with the size of `items`.
template <class List, class Items>
void fillList(List list, const Items& items) {
  unsigned position = 0;
  for (const auto& item : items) list.set(position++, item);
}

// The bytes of a message of type T, which `fill` builds.
template <class T, class Fill>
std::string encode(Fill&& fill) {
  capnp::MallocMessageBuilder message;
  fill(message.initRoot<T>());
  const auto words = capnp::messageToFlatArray(message);
  return {words.asChars().begin(), words.asChars().size()};
}

// A message that owns its bytes. Reading is lazy, so any accessor may throw on bad input: see currentError().
template <class T>
class Decoded {
 public:
  explicit Decoded(std::string_view bytes) : words_(kj::heapArray<capnp::word>(bytes.size() / sizeof(capnp::word))) {
    if (bytes.empty() || bytes.size() % sizeof(capnp::word) != 0) {
      fail(SOL_INVALID, "malformed message: {} bytes are not a positive number of words", bytes.size());
    }
    std::memcpy(words_.asBytes().begin(), bytes.data(), bytes.size());
    capnp::ReaderOptions options;
    options.traversalLimitInWords += 64 * words_.size();
    reader_ = std::make_unique<capnp::FlatArrayMessageReader>(words_, options);
    root_ = reader_->getRoot<T>();
  }

  const T::Reader& operator*() const { return root_; }
  const T::Reader* operator->() const { return &root_; }

 private:
  kj::Array<capnp::word> words_;
  std::unique_ptr<capnp::FlatArrayMessageReader> reader_;
  T::Reader root_;
};

}  // namespace sol
