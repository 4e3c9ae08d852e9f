// A process on a Vector Engine, through VE Offloading.
#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace sol::ve {

// The numbers of the cards' nodes. Fails with the reason if none can be used.
std::vector<int> findNodes();

// It lasts as long as this process, since VE Offloading cannot make a second. It does one thing at a time.
class Card {
 public:
  static Card& of(uint32_t index);

  uint64_t allocate(size_t bytes);
  void release(uint64_t address);
  void write(uint64_t address, const void* host, size_t bytes);
  void read(void* host, uint64_t address, size_t bytes);
  uint64_t load(const std::string& path);
  void unload(uint64_t library);
  uint64_t find(uint64_t library, const std::string& symbol);
  // Copies the words there, and waits for function(their address, their count).
  uint64_t call(uint64_t function, std::span<const uint64_t> words);

 private:
  explicit Card(int node);
  std::unique_lock<std::recursive_mutex> take();

  std::recursive_mutex mutex_;
  int owner_;
  void* process_;
  void* context_ = nullptr;
  uint64_t words_ = 0;
  size_t room_ = 0;
};

}  // namespace sol::ve
