// libsycl, as far as it leads from a queue to its context. A test lays out the queue itself.
#include <cstdint>
#include <memory>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)
namespace sycl::inline _V1 {

struct context {
  uintptr_t getNative() const;

  std::shared_ptr<uintptr_t> native;
};

struct queue {
  char get_backend() const;
  context get_context() const;

  uintptr_t backend;
  uintptr_t native;
};

uintptr_t context::getNative() const { return *native; }
char queue::get_backend() const { return static_cast<char>(backend); }
context queue::get_context() const { return {std::make_shared<uintptr_t>(native)}; }

}  // namespace sycl::inline _V1
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)
