#include <fstream>

#include "plugins/devices/hip/limits.h"
#include "plugins/devices/hip/runtime/api.h"

namespace sol::hip {
namespace {

class Driver : public gpu::Driver {
 public:
  Driver() {
    int count = 0;
    api_.check(api_.hipGetDeviceCount(&count), "start");
    for (int i = 0; i < count; ++i) targets.push_back(targetOf(i));
  }

  std::unique_ptr<gpu::Device> open(size_t index) override { return openDevice(api_, static_cast<int>(index)); }

  float loadOf(size_t index) const override {
    std::ifstream file(fmt::format("/sys/bus/pci/devices/{}/gpu_busy_percent", targets[index].uuid));
    float percent = 0;
    return file >> percent ? percent / 100 : NAN;
  }

 private:
  // Many GPUs have no UUID, so their address on the bus stands in for one.
  gpu::Target targetOf(int index) const {
    std::array<hipDeviceProp_t, 2> room{};  // Later releases write more.
    std::array<char, 64> address{};
    api_.check(api_.hipGetDeviceProperties(room.data(), index), "list its devices");
    api_.check(api_.hipDeviceGetPCIBusId(address.data(), address.size() - 1, index), "list its devices");
    // Features follow a colon. A code object that names none runs with any.
    std::string name = static_cast<const char*>(room[0].gcnArchName);
    name = name.substr(0, name.find(':'));
    const auto* const known =
        std::ranges::find(kGenerations, name, [](int each) { return fmt::format("gfx{:x}", each); });
    gpu::Target target{.model = static_cast<const char*>(room[0].name), .uuid = address.data()};
    if (target.model.empty()) target.model = "AMD " + name;
    if (known == kGenerations.end()) {
      target.unavailable = fmt::format("it is {}, and SOL knows gfx{:x}", name, fmt::join(kGenerations, ", gfx"));
      return target;
    }
    target.limits = limitsOf(*known);
    target.architecture = architectureOf(target);
    return target;
  }

  Api api_;
};

}  // namespace
}  // namespace sol::hip

const char* const sol::gpu::kRuntimeName = "amd";

std::unique_ptr<sol::gpu::Driver> sol::gpu::startDriver() { return std::make_unique<hip::Driver>(); }
