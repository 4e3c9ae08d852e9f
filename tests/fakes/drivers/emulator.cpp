#include "tests/fakes/drivers/emulator.h"

#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>

#include "sdk/error.h"
#include "support/os/process.h"

namespace sol::testing {
namespace {

using boost::context::fiber;
using Scope = Meaning::Scope;

class Workgroup {
 public:
  Workgroup(const emulation::EmulatedKernel& program, std::span<const Meaning* const> meanings, size_t warp,
            void* const* parameters)
      : program_(program),
        meanings_(meanings),
        warp_(warp),
        parameters_(parameters),
        lanes_(program.threads),
        threads_(program.threads) {
    running = this;
  }
  Workgroup(const Workgroup&) = delete;
  Workgroup& operator=(const Workgroup&) = delete;
  ~Workgroup() { running = nullptr; }

  void run(std::array<uint32_t, 2> group) {
    for (const auto* array = program_.shared; array->start != nullptr; ++array)
      std::memset(array->start, 0xff, array->bytes);
    for (uint32_t i = 0; i < lanes_.size(); ++i) lanes_[i] = {i, group};
    if (std::ranges::all_of(meanings_, [](const Meaning* each) { return each->scope == Scope::Thread; })) {
      for (current_ = 0; current_ < lanes_.size(); ++current_) program_.thread(parameters_);
      return;
    }
    for (Thread& thread : threads_) start(thread);
    const size_t warps = (lanes_.size() + warp_ - 1) / warp_;
    do {
      for (size_t i = 0; i < warps; ++i) advance((group[0] % 2 == 0 ? i : warps - 1 - i) * warp_);
      requireTogether(threads_);
    } while (threads_.front().at != nullptr);
  }

  // Code that the program has called cannot throw.
  static void perform(const emulation::Instruction* which, emulation::Register* result,
                      const emulation::Register* operands) {
    Workgroup& self = *running;
    const Meaning& meaning = *self.meanings_[which - self.program_.instructions];
    Lane& lane = self.lanes_[self.current_];
    std::tie(lane.result, lane.operands) = std::tie(result, operands);
    if (meaning.scope == Scope::Thread) return meaning.run({&lane, 1});
    Thread& thread = self.threads_[self.current_];
    thread.at = &meaning;
    thread.site = __builtin_return_address(0);
    thread.scheduler = std::move(thread.scheduler).resume();
  }

 private:
  struct Thread {
    fiber own;
    fiber scheduler;
    const Meaning* at = nullptr;  // Null once it has ended.
    const void* site = nullptr;
  };

  void start(Thread& thread) {
    static boost::context::pooled_fixedsize_stack stacks(96U << 10U);
    thread.own = fiber(std::allocator_arg, stacks, [this, &thread](fiber&& scheduler) {
      thread.scheduler = std::move(scheduler);
      program_.thread(parameters_);
      thread.at = nullptr;
      thread.site = nullptr;
      return std::move(thread.scheduler);
    });
  }

  static void requireTogether(std::span<const Thread> threads) {
    const auto stray =
        std::ranges::find_if(threads, [&](const Thread& each) { return each.site != threads.front().site; });
    if (stray != threads.end())
      fail(SOL_INTERNAL, "only some threads have reached {}",
           (stray->at != nullptr ? stray->at : threads.front().at)->name);
  }

  // One warp, to its next barrier or its end.
  void advance(size_t first) {
    const size_t count = std::min(warp_, lanes_.size() - first);
    for (;;) {
      for (current_ = first; current_ < first + count; ++current_)
        threads_[current_].own = std::move(threads_[current_].own).resume();
      requireTogether(std::span(threads_).subspan(first, count));
      const Meaning* meaning = threads_[first].at;
      if (meaning == nullptr || meaning->scope == Scope::Workgroup) return;
      if (meaning->lanes != 0 && meaning->lanes != count)
        fail(SOL_INTERNAL, "{} needs {} lanes, and has {}", meaning->name, meaning->lanes, count);
      meaning->run(std::span(lanes_).subspan(first, count));
    }
  }

  static inline Workgroup* running = nullptr;

  const emulation::EmulatedKernel& program_;
  std::span<const Meaning* const> meanings_;
  size_t warp_;
  void* const* parameters_;
  std::vector<Lane> lanes_;
  std::vector<Thread> threads_;
  size_t current_ = 0;
};

}  // namespace

std::unique_ptr<EmulatedKernel> EmulatedKernel::load(const void* image) {
  const auto* const bytes = static_cast<const char*>(image);
  if (std::strncmp(bytes, ELFMAG, SELFMAG) != 0) return nullptr;
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  if (header.e_machine != EM_X86_64 && header.e_machine != EM_AARCH64) return nullptr;
  return std::unique_ptr<EmulatedKernel>(
      new EmulatedKernel({bytes, header.e_shoff + size_t{header.e_shnum} * header.e_shentsize}));
}

EmulatedKernel::EmulatedKernel(std::string_view image)
    : file_(sealedFile(image)), library_(dlopen(descriptorPath(file_.get()).c_str(), RTLD_NOW)) {
  if (library_ == nullptr) fail(SOL_INTERNAL, "{}", dlerror());
  program_ = static_cast<const emulation::EmulatedKernel*>(dlsym(library_, "program"));
  for (emulation::Instruction* each = program_->instructions; each->name != nullptr; ++each) {
    meanings_.push_back(&meaningOf(each->name));
    each->run = Workgroup::perform;
  }
}

EmulatedKernel::~EmulatedKernel() { dlclose(library_); }

void EmulatedKernel::run(std::array<uint32_t, 2> grid, size_t warp, void* const* parameters) const {
  Workgroup group(*program_, meanings_, warp, parameters);
  for (uint32_t y = 0; y < grid[1]; ++y) {
    for (uint32_t x = 0; x < grid[0]; ++x) group.run({x, y});
  }
}

}  // namespace sol::testing
