#include "plugins/devices/ve/runtime/card.h"

#include <unistd.h>

#include <map>
#include <memory>

#include "plugins/devices/gpu/runtime/vendor_library.h"
#include "plugins/devices/ve/runtime/linking.h"

namespace sol::ve {
namespace {

constexpr int kMostNodes = 64;
constexpr uint64_t kNoRequest = UINT64_MAX;

// No distribution packages ve_offload.h. These are its functions at API version 11, with void for its opaque types.
struct Api {
  const gpu::VendorLibrary library{{"libveo.so.1", "/opt/nec/ve/veos/lib64/libveo.so.1"},
                                   "SOL_VEO_LIBRARY",
                                   "install NEC's VE Offloading to run the kernels"};
  void* (*proc_create)(int) = library.find("veo_proc_create");
  void* (*context_open)(void*) = library.find("veo_context_open");
  uint64_t (*load_library)(void*, const char*) = library.find("veo_load_library");
  int (*unload_library)(void*, uint64_t) = library.find("veo_unload_library");
  uint64_t (*get_sym)(void*, uint64_t, const char*) = library.find("veo_get_sym");
  int (*alloc_mem)(void*, uint64_t*, size_t) = library.find("veo_alloc_mem");
  int (*free_mem)(void*, uint64_t) = library.find("veo_free_mem");
  int (*read_mem)(void*, void*, uint64_t, size_t) = library.find("veo_read_mem");
  int (*write_mem)(void*, uint64_t, const void*, size_t) = library.find("veo_write_mem");
  void* (*args_alloc)() = library.find("veo_args_alloc");
  int (*args_set_u64)(void*, int, uint64_t) = library.find("veo_args_set_u64");
  void (*args_free)(void*) = library.find("veo_args_free");
  uint64_t (*call_async)(void*, uint64_t, void*) = library.find("veo_call_async");
  int (*call_wait_result)(void*, uint64_t, uint64_t*) = library.find("veo_call_wait_result");
};

const Api& veo() {
  static const Api api;
  return api;
}

void require(bool holds, std::string_view action) {
  if (!holds) fail(SOL_UNAVAILABLE, "the Vector Engine cannot {}", action);
}

}  // namespace

std::vector<int> findNodes() {
  veo();
  findCompiler();
  // VE Offloading reads that variable itself, and then the scheduler's.
  if (!environment("VE_NODE_NUMBER").empty()) return {-1};
  std::vector<int> nodes;
  for (int node = 0; node < kMostNodes; ++node) {
    if (access(fmt::format("/dev/veslot{}", node).c_str(), F_OK) == 0) nodes.push_back(node);
  }
  if (nodes.empty()) fail(SOL_UNAVAILABLE, "there is no card in /dev");
  return nodes;
}

Card& Card::of(uint32_t index) {
  static std::mutex mutex;
  static auto* const cards = new std::map<uint32_t, std::unique_ptr<Card>>;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Card>& card = (*cards)[index];
  if (card) return *card;
  const std::vector<int> nodes = findNodes();
  if (index >= nodes.size()) fail(SOL_UNAVAILABLE, "there is no ve device {}", index);
  card.reset(new Card(nodes[index]));
  return *card;
}

Card::Card(int node) : owner_(getpid()), process_(veo().proc_create(node)) {
  require(process_ != nullptr, "start a process");
  context_ = veo().context_open(process_);
  require(context_ != nullptr, "open a context");
}

std::unique_lock<std::recursive_mutex> Card::take() {
  require(owner_ == getpid(), "serve a forked child; start processes with \"spawn\" instead");
  return std::unique_lock(mutex_);
}

uint64_t Card::allocate(size_t bytes) {
  const auto lock = take();
  uint64_t address = 0;
  // A kernel reads whole words.
  require(veo().alloc_mem(process_, &address, bytes + 8) == 0 && address != 0, fmt::format("allocate {} bytes", bytes));
  return address;
}

void Card::release(uint64_t address) {
  const auto lock = take();
  veo().free_mem(process_, address);
}

void Card::write(uint64_t address, const void* host, size_t bytes) {
  const auto lock = take();
  require(bytes == 0 || veo().write_mem(process_, address, host, bytes) == 0, "copy to the card");
}

void Card::read(void* host, uint64_t address, size_t bytes) {
  const auto lock = take();
  require(bytes == 0 || veo().read_mem(process_, host, address, bytes) == 0, "copy from the card");
}

uint64_t Card::load(const std::string& path) {
  const auto lock = take();
  const uint64_t library = veo().load_library(process_, path.c_str());
  require(library != 0, "load the kernels");
  return library;
}

void Card::unload(uint64_t library) {
  const auto lock = take();
  veo().unload_library(process_, library);
}

uint64_t Card::find(uint64_t library, const std::string& symbol) {
  const auto lock = take();
  const uint64_t address = veo().get_sym(process_, library, symbol.c_str());
  if (address == 0) fail(SOL_INVALID, "the code object has no kernel {}", symbol);
  return address;
}

uint64_t Card::call(uint64_t function, std::span<const uint64_t> words) {
  const auto lock = take();
  if (words.size_bytes() > room_) {
    const uint64_t larger = allocate(2 * words.size_bytes());
    if (words_ != 0) release(words_);
    std::tie(words_, room_) = std::pair(larger, 2 * words.size_bytes());
  }
  write(words_, words.data(), words.size_bytes());
  const std::unique_ptr<void, void (*)(void*)> arguments(veo().args_alloc(), veo().args_free);
  require(arguments && veo().args_set_u64(arguments.get(), 0, words_) == 0 &&
              veo().args_set_u64(arguments.get(), 1, words.size()) == 0,
          "take a call");
  const uint64_t request = veo().call_async(context_, function, arguments.get());
  uint64_t result = 0;
  require(request != kNoRequest && veo().call_wait_result(context_, request, &result) == 0, "run the kernels");
  return result;
}

}  // namespace sol::ve
